from seasonfl.cli.commands import main

main()

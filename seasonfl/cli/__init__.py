"""The command line. Nothing here imports torch before the flags are parsed."""

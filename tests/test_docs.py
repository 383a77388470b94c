import re
import runpy
import tomllib

import pytest
from support.commands import ROOT

from seasonfl.report.studies import Series, group_by_study
from seasonfl.report.tables.forward import create_datasets_table
from seasonfl.results import store

GENERATOR = runpy.run_path(str(ROOT / "docs" / "make_tables.py"))


def read_tables(page):
    return GENERATOR["TABLE_PATTERN"].findall((ROOT / page).read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", GENERATOR["PAGES"])
def test_result_tables_match_the_metrics_files(page):
    """If this fails after a study was rerun, run `python docs/make_tables.py`."""
    assert GENERATOR["format_page"](page) == (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("page", "text_table"), [("README.md", "Page"), ("docs/results.md", "Data set")]
)
def test_every_result_table_is_generated(page, text_table):
    headers = [GENERATOR["split_header"](table)[0] for table in read_tables(page)]
    assert sorted(headers) == sorted([*GENERATOR["PAGES"][page](), text_table])


def test_readme_results_have_the_stated_seed_counts():
    seed_counts = dict.fromkeys(["class_incremental_vit_b", *GENERATOR["SITES"]], 3)
    for experiment, seed_count in (seed_counts | {"methods": 5, "closed_form": 5}).items():
        arms = GENERATOR["read_metrics"](experiment)["arms"].values()
        assert {len(arm["runs"]) for arm in arms} == {seed_count}, experiment


def test_readme_sites_table_matches_the_report():
    results = store.read_all_results(ROOT / "results" / "reference")
    table = create_datasets_table(Series("real_sites", group_by_study(results)["real_sites"]))
    columns = [1, table.header.index("FedAvg"), -4, -3, -2]
    expected = [[row[column].split(" ± ")[0] for column in columns] for row in table.cells[1:]]
    [readme_table] = [text for text in read_tables("README.md") if text.startswith("| Data set")]
    rows = [line.strip("| ").split(" | ")[1:] for line in readme_table.splitlines()[2:]]
    assert sorted(rows) == sorted(expected) and len(rows) == 9


def test_settings_page_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["format_page"]()
    assert page == (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")],
    ids=lambda page: page.name,
)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_wheel_includes_every_module_and_data_file():
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = configuration["tool"]["setuptools"]["package-data"]["seasonfl"]
    package = ROOT / "seasonfl"
    included = {file for pattern in patterns for file in package.glob(pattern)}
    assert included >= {*package.rglob("*.py"), *package.rglob("*.gz"), *package.rglob("*.json")}


def test_imports_follow_the_documented_package_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)/` \|", page, re.M)
    package = ROOT / "seasonfl"
    dependencies = {}
    for file in set(package.rglob("*.py")) - set(package.glob("__*.py")):
        subpackage = file.relative_to(package).parts[0]
        source = file.read_text("utf-8")
        imported = re.findall(r"(?:from|import) seasonfl(?:\.| import )([a-z]\w+)", source)
        dependencies.setdefault(subpackage, set()).update(imported)
    assert sorted(order) == sorted(dependencies)
    for index, subpackage in enumerate(order):
        assert dependencies[subpackage] <= set(order[: index + 1]), subpackage


def test_report_imports_no_training_code():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "seasonfl/report").rglob("*.py"))
    imported = set(re.findall(r"from seasonfl\.(data\.\w+|\w+)", source))
    assert imported <= {"report", "results", "data.metrics", "settings", "utils"}

import datetime
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import xlsxwriter
import xlwt

from pipeline.errors import PipelineError
from pipeline.questions.choices import EARLIER
from pipeline.questions.discovery import find_data
from pipeline.questions.formats.number_formats import shown_as
from pipeline.questions.rows import Rows
from tests.questions.test_layouts import said
from tests.questions.test_tables import HEADER

MOMENT = datetime.datetime(2021, 3, 4, 15, 5, 9)
NAMES = ["image", "question", "answer"]


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.456, "0.0%", "45.6%"),
        (2.5, "0", "3"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.0", "0.0"),
        (0.5, "#.##", ".5"),
        (-1234.5, "#,##0.00", "-1,234.50"),
        (-3, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($3)"),
        (3.5, "#,##0.00\\ [$€-407]", "3.50 €"),
        (0, '_(* #,##0_);_(* (#,##0);_(* "-"_)', "-"),
        (4, 'General" cm"', "4 cm"),
        (123, "00-00", "01-23"),
        (123456, "00\\-00", "1234-56"),
        (5551234, "(000) 000-0000", "(000) 555-1234"),
        (MOMENT, "[$-407]dd.mm.yyyy", "04.03.2021"),
        (1.75, "# ?/?", "1 3/4"),
        (2, "# ??/??", "2"),
        (0.5, "?/8", "4/8"),
        (MOMENT, "yyyy\\-mm\\-dd hh:mm:ss", "2021-03-04 15:05:09"),
        (MOMENT, "[$-409]ddd, mmmm d, yy;@", "Thu, March 4, 21"),
        (MOMENT.time(), "h:mm AM/PM", "3:05 PM"),
        (MOMENT, "mm:ss", "05:09"),
        (1e6, "0.00E+00", None),
        (5000, "0,", None),
        (5, "[>3]0;0.0", None),
        (MOMENT, "[$-407]mmmm", None),
        (MOMENT, "mm:ss.0", None),
        (datetime.timedelta(hours=30), "[h]:mm", None),
    ],
)
def test_a_cell_is_shown_by_its_format(value, code, text):
    assert shown_as(value, code) == text


def xlsx(name, cells):
    with xlsxwriter.Workbook(name) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [*NAMES, "notes"])
        for row, (value, code) in enumerate(cells, 1):
            sheet.write_row(row, 0, ["a", "q"])
            sheet.write(row, 2, value, book.add_format({"num_format": code}))
            sheet.write(row, 3, 1e6, book.add_format({"num_format": "0.00E+00"}))


def xls(name, cells):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet1")
    for column, text in enumerate(NAMES):
        sheet.write(0, column, text)
    sheet.write_merge(1, len(cells), 0, 0, "a")
    for row, (value, code) in enumerate(cells, 1):
        sheet.write(row, 1, "q")
        sheet.write(row, 2, value, xlwt.easyxf(num_format_str=code))
    book.save(name)


def ods(name, rows):
    spaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"'
        for n in ("office", "table", "text")
    )
    header = row(*map(cell, NAMES))
    table = f'<table:table table:name="Sheet1">{header}{"".join(rows)}</table:table>'
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr(
            "content.xml", f"<office:document-content {spaces}>{table}</office:document-content>"
        )


def row(*cells, times=1):
    return (
        f'<table:table-row table:number-rows-repeated="{times}">{"".join(cells)}</table:table-row>'
    )


def cell(text, more=""):
    return f"<table:table-cell {more}><text:p>{text}</text:p></table:table-cell>"


@pytest.mark.parametrize("write", [xlsx, xls])
def test_a_workbook_is_read_as_it_is_shown_and_for_an_earlier_run_as_stored(write):
    cells = [(0.45, "0%"), (7, "000"), (MOMENT.date(), "d.m.yyyy"), (0.1 + 0.2, "General")]
    write(f"val.{write.__name__}", cells)
    texts = ["45%", "007", "4.3.2021", "0.3"]
    assert said(find_data().choose().table) == [("a", "q", text) for text in texts]
    stored = said(find_data(remembered=EARLIER).choose().table)
    assert [answer for *_, answer in stored[:3]] == ["0.45", "7", "2021-03-04"]


def test_every_row_of_a_long_sheet_is_counted_for_predict():
    for write in (xlsx, xls):
        write(f"new.{write.__name__}", [(1, "0")] * 300)
    ods("new.ods", [row(cell("a"), cell("q"))] * 300)
    for name in ("new.xlsx", "new.xls", "new.ods"):
        assert len(rows := Rows(Path(name))) == len(list(rows)) == 300


def test_a_format_that_is_not_known_is_refused_by_its_cell():
    xlsx("val.xlsx", [(1, "0"), (1e6, "0.00E+00")])
    with pytest.raises(PipelineError, match=r"row 3: under 'answer', .*0\.00E\+00.* as CSV"):
        find_data().choose()


def test_an_opendocument_sheet():
    share = cell("45%", 'office:value-type="percentage" office:value="0.45"')
    rest = '<table:table-cell table:number-columns-repeated="16000"/>'
    rows = [
        row(cell("a", 'table:number-rows-spanned="2"'), cell('Is<text:s text:c="2"/>it?'), share),
        row("<table:covered-table-cell/>", cell("q"), cell("<text:span>x</text:span>y"), rest),
        row(rest, times=1_000_000),
    ]
    ods("val.ods", rows)
    assert said(find_data().choose().table) == [("a", "Is  it?", "45%"), ("a", "q", "xy")]


def test_huge_workbooks_cost_little_as_neighbours_and_are_refused_as_data():
    Path("train.csv").write_text(f"{HEADER}a,q,x")
    ods("plan.ods", [row(cell("x", 'table:number-columns-repeated="1000"'), times=1_000_000)])
    with xlsxwriter.Workbook("budget.xlsx") as book:
        book.add_worksheet().write("Z1048576", 1)
    xlsx("warm-up.xlsx", [(1, "0")])
    find_data("warm-up.xlsx")
    tracemalloc.start()
    try:
        assert len(find_data("train.csv").read("train")) == 1
        with pytest.raises(PipelineError, match="50,000,000 cells"):
            find_data("plan.ods").choose()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_limit_holds_where_a_sheet_misstates_its_size():
    with xlsxwriter.Workbook("true.zip") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, NAMES)
        sheet.write("XFD5000", "stray")
    with zipfile.ZipFile("true.zip") as true, zipfile.ZipFile("val.xlsx", "w") as false:
        for name in true.namelist():
            false.writestr(name, true.read(name).replace(b"A1:XFD5000", b"A1:C2"))
    with pytest.raises(PipelineError, match="50,000,000 cells"):
        find_data().choose()


@pytest.mark.parametrize("content", [b"", b"image,question\na,q", b"PK\x05\x06" + bytes(18)])
def test_what_is_no_workbook_is_refused(content):
    Path("val.xlsx").write_bytes(content)
    with pytest.raises(PipelineError, match=r"Cannot read val\.xlsx as a workbook"):
        find_data("val.xlsx").choose()

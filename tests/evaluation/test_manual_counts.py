import re
import zipfile
from pathlib import Path

import pytest

from helpers import CLASSES, make_detections
from mmfruit.data.formats.spreadsheet import parse_number
from mmfruit.errors import InputError
from mmfruit.evaluation.manual_counts import compare_manual_counts, read_manual_counts

ROOT = Path("images")
IMAGE_NAMES = ("north/a.jpg", "north/b.jpg", "south/c.jpg")
CLEAN_TEXT = "image,ripe,unripe\na.jpg,3,1.5\nb.jpg,0,2\nc.jpg,12,0\n"
EXPECTED_COUNTS = {
    "north/a.jpg": {"ripe": 3, "unripe": 1.5},
    "north/b.jpg": {"ripe": 0, "unripe": 2},
    "south/c.jpg": {"ripe": 12, "unripe": 0},
}
# The same file name in two plots.
REPEATED_NAMES = ("1/IMG_1.jpg", "2/IMG_1.jpg")


def read_counts(content, image_names=IMAGE_NAMES, classes=CLASSES):
    """`content` is text, bytes, or None for a file that has been written."""
    path = Path("counts")
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manual_counts(path, ROOT, [ROOT / name for name in image_names], classes)


def index_counts(manual_counts):
    return {row.path.relative_to(ROOT).as_posix(): row.counts for row in manual_counts.rows}


def write_workbook(sheets):
    def format_cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = ""
    links = ""
    with zipfile.ZipFile("counts", "w") as archive:
        for index, (name, rows) in enumerate(sheets.items(), 1):
            entries += f'<sheet name="{name}" sheetId="{index}" r:id="r{index}"/>'
            links += f'<Relationship Id="r{index}" Type="{namespace}/worksheet" Target="worksheets/{index}.xml"/>'
            cells = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/worksheets/{index}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{namespace}"><sheets>{entries}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root_link = f'<Relationship Id="r" Type="{namespace}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root_link}</Relationships>")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TEXT,
        "sep=;\r\nimage;ripe;unripe\r\na.jpg;3,0;1,5\r\nb.jpg;0,0;2,0\r\nc.jpg;12,0;0,0\r\n",
        f"Fruit count, June\nObserver,Ann\n\n{CLEAN_TEXT}",
        CLEAN_TEXT.replace("\n", "\n\n,,\n"),
        CLEAN_TEXT.upper(),
        CLEAN_TEXT.replace(".jpg", ""),
        CLEAN_TEXT.replace(",", " "),
        CLEAN_TEXT.replace(",", "\t").encode("utf-16"),
        f"Zählung für Äpfel\n{CLEAN_TEXT}".encode("cp1252"),
        CLEAN_TEXT.replace("a.jpg", r"C:\field\north\a.jpg").replace("b.jpg", "./images/north/b.jpg"),
        f"{CLEAN_TEXT}Total,15,3.5\nCounted twice\n",
        "No.,Unripe (n),No. of ripe fruits,Bild,Fruit\n1,1.5,3,a.jpg,apple\n2,2,0,b.jpg,apple\n3,0,12,c.jpg,apple",
    ],
)
def test_manual_counts_read_like_clean_file(content):
    manual_counts = read_counts(content)
    assert index_counts(manual_counts) == EXPECTED_COUNTS
    assert manual_counts.skipped_rows == {}


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("gbk", ("成熟", "未熟")),
        ("cp1252", ("mûr", "abîmé")),
        ("cp1251", ("спелый", "зелёный")),
        ("cp932", ("完熟", "未熟")),
    ],
)
def test_manual_counts_read_class_names_in_legacy_encoding(encoding, classes):
    content = f"image;{classes[0]};{classes[1]}\na.jpg;3;1\n".encode(encoding)
    assert index_counts(read_counts(content, classes=classes)) == {"north/a.jpg": {classes[0]: 3, classes[1]: 1}}


def test_manual_counts_read_only_sheet_with_counts():
    rows = [["Image", "Ripe", "Unripe"], [12, 3, 1.234]]
    write_workbook({"Notes": [["Year", 2026]], "June": [["Trial"], *rows]})
    assert index_counts(read_counts(None, ["0012.jpg"])) == {"0012.jpg": {"ripe": 3, "unripe": 1.234}}
    write_workbook({"June": rows, "July": rows})
    with pytest.raises(InputError, match="'June', 'July'"):
        read_counts(None, ["0012.jpg"])


@pytest.mark.parametrize(
    ("content", "image_names", "expected"),
    [
        ("a.jpg,3\nc.jpg,4", IMAGE_NAMES, {"north/a.jpg": 3, "south/c.jpg": 4}),
        ("Parzelle;Anzahl\nNorth;3\nSouth;4", IMAGE_NAMES, {"north": 3, "south": 4}),
        ("plot,image,count\n2,IMG_1,3\n1,IMG_1,4", REPEATED_NAMES, {"2/IMG_1.jpg": 3, "1/IMG_1.jpg": 4}),
        ("id,image,count\n1,2,1\n2,1,2", ["1.jpg", "2.jpg"], {"2.jpg": 1, "1.jpg": 2}),
        ("image,count\n'=a.jpg,3", ["=a.jpg"], {"=a.jpg": 3}),
    ],
)
def test_manual_counts_match_totals_to_images_or_directories(content, image_names, expected):
    assert index_counts(read_counts(content, image_names)) == {name: {None: count} for name, count in expected.items()}


def test_manual_counts_list_unmatched_and_uncounted_rows():
    manual_counts = read_counts("image,count\nd.jpg,1\na.jpg,3\nb.jpg,n/a\nnorth/c.jpg,2\n,6")
    assert index_counts(manual_counts) == {"north/a.jpg": {None: 3}}
    assert list(manual_counts.skipped_rows) == [2, 4, 5, 6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row has a count"),
        (b"PK\x03\x04 truncated", "not an xlsx"),
        ("image,count\nIMG_1.jpg,3", "row 2: 'IMG_1.jpg' may be"),
        ("image,count\na.jpg,3\nA,4", "rows 2 and 3 both count"),
        ("image,count\na.jpg,3\nnorth,4", "rows 2 and 3 both count"),
        (
            "image,count\na.jpg,3\nb.jpg,about 4",
            "row 3: expected a count of 0 or more in column 'count', got 'about 4'",
        ),
        ("image,count\na.jpg,-3", "got '-3'"),
        ("image,ripe,unripe\na.jpg,3,1\nb.jpg,3,", "column 'unripe', got ''"),
        ("image;count\na.jpg;1,234", "write 1234 or 1.23"),
        ("image,ripe,unripe\na.jpg,3,5,1", "row 2: has 4 cells"),
        ("image,ripe,unripe,total\na.jpg,3,1,5", "the total is 5, but"),
        ("image,red,green\na.jpg,3,1", "column 'red', column 'green'"),
        ("id,image,count\n7,a.jpg,3 fruits", "with numbers are: column 'id'"),
        ("image,ripe,Ripe count\na.jpg,3,1", "both count class 'ripe'"),
        ('image,count,note\na.jpg,3,"blurred\nb.jpg,4,', "row 2: a quotation mark"),
        ("x,y,count\na.jpg,b.jpg,3", "both name images"),
    ],
)
def test_manual_counts_reject_ambiguous_file(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_counts(content, [*IMAGE_NAMES, *REPEATED_NAMES])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1.2E+01", 12), ("１２", 12), ("1\xa0234,5", 1234.5), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1_0", None)],
)
def test_parse_number_accepts_regional_forms(text, expected):
    assert parse_number(text) == expected


@pytest.mark.parametrize(("title", "expected_prediction"), [("ripe", 2), ("total", 4)])
def test_compare_manual_counts_sums_counted_classes_over_directory(title, expected_prediction):
    rows = read_counts(f"plot,{title}\nnorth,5").rows
    detections = make_detections([("ripe", 0.9, 0, 0, 9, 9), ("unripe", 0.9, 20, 0, 29, 9)])
    comparison = compare_manual_counts(rows, {ROOT / name: detections for name in IMAGE_NAMES})
    assert [values.tolist() for values in comparison.total] == [[5], [expected_prediction]]

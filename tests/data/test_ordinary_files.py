"""Files as people and spreadsheets save them give the same examples as the clean one."""

import csv
import datetime
import io
import json
import re
import zipfile

import openpyxl
import pytest

import stratagem as sg

TASK = "customer_text, price: float -> label"
HEADER = ["customer_text", "price", "label"]
ROWS = [
    ['我的快递还没有到，请帮我查一下; "加急"', 1234.5, "物流"],
    ["第一行\n第二行, 请退款", 0.25, "退款"],
    ["007", 3.0, "NA"],
]
CLEAN = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def as_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


def as_xlsx(*sheets, formats=()):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for place, shown in dict(formats).items():
        sheet[place].number_format = shown
    book.save(file := io.BytesIO())
    return file.getvalue()


def read(folder, name, content, task=TASK, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [dict(example) for example in sg.read_examples(folder / name, task, **options)]


TEXT = as_csv([HEADER, *ROWS])
WITH_COMMAS = [
    [text, price, label]
    for (text, _, label), price in zip(ROWS, ["1.234,5", "0,250", "3"], strict=True)
]
UNTIDY = [['Tickets, "May', ""], [], [" Customer Text ", "ID", "PRICE", "Label"], [""] * 4]
UNTIDY += [[text, 1, *rest] for text, *rest in ROWS]
FILES = {
    **{f"{ord(mark)}.csv": as_csv([HEADER, *ROWS], delimiter=mark) for mark in ",;\t|"},
    **{f"{code}.csv": TEXT.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "gbk")},
    "spaced.csv": "\n".join(", ".join(as_csv([[c]]).strip() for c in r) for r in [HEADER, *ROWS]),
    "crlf.csv": TEXT.replace("\n", "\r\n"),
    "cr.txt": TEXT.replace("\n", "\r"),
    "title.csv": '"May" tickets, all of them\n' + TEXT,
    "untidy.csv": as_csv(UNTIDY),
    "joined.csv": as_csv([HEADER, ROWS[0]]) + "\ufeff" + as_csv([HEADER, *ROWS[1:]]),
    "commas.csv": "sep=;\n" + as_csv([HEADER, *WITH_COMMAS], delimiter=";"),
    "list.json": json.dumps(CLEAN, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": CLEAN}),
    "columns.json": json.dumps({name: [row[name] for row in CLEAN] for name in HEADER}),
    "pandas.json": json.dumps({k: {n: row[k] for n, row in enumerate(CLEAN)} for k in HEADER}),
    "lines.json": "\n".join(map(json.dumps, CLEAN)),
    "gbk.jsonl": "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in CLEAN).encode("gbk"),
    "plain.xlsx": as_xlsx([HEADER, *ROWS]),
    "untidy.xlsx": as_xlsx([["Notes"]], UNTIDY),
}


@pytest.mark.parametrize("name", FILES)
def test_variants_match_the_clean_file(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == CLEAN


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("Müller möchte ein Café", "cp1252"),
        ("我的包裹還沒有到，請幫我查詢", "big5"),
        ("It’s late", "cp1252"),
        ("informação", "cp1252"),
        ("退款", "gbk"),
        ("是", "gbk"),
        ("Zażółć gęślą jaźń i gdzie jest paczka", "cp1250"),
        ("Где моя посылка", "cp1251"),
        ("荷物が届きません", "shift_jis"),
    ],
)
def test_legacy_encodings_are_detected(text, code, tmp_path):
    content = f"text,label\n{text},a\n".encode(code)
    assert read(tmp_path, "a.csv", content, "text -> label")[0]["text"] == text
    assert read(tmp_path, "a.csv", content, "text -> label", encoding=code)[0]["text"] == text


def test_numeric_cells_are_read_as_displayed(tmp_path):
    cells = [7, 1.5, 0.05, 12, datetime.datetime(2024, 5, 1), True]
    rows, looks = (
        [["text", "label"], *([c, "a"] for c in cells)],
        {"A2": "000", "A3": "0.00", "A4": "0%"},
    )
    found = read(tmp_path, "a.xlsx", as_xlsx(rows, formats=looks), "text -> label")
    assert [row["text"] for row in found] == ["007", "1.50", "5%", "12", "2024-05-01", "TRUE"]
    assert read(tmp_path, "a.jsonl", '{"text": 1.50, "label": 2.0}', "text -> label: int") == [
        {"text": "1.50", "label": 2}
    ]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["1,234", "2,5"], "float", [1.234, 2.5]),
        (["1,234", "2.5"], "float", [1234, 2.5]),
        (["1.234", "2,5", "−1 000,5"], "float", [1234, 2.5, -1000.5]),
        (["1.234", "1e3"], "float", [1.234, 1000]),
        (["1,000", "2.000"], "int", [1000, 2000]),
        (["1.000", "0.000"], "int", [1, 0]),
        (["5", "1,234"], "float", "line 3, column 'n', holds '1,234', which may be 1234 or 1.234"),
        (["1.000", "2.000"], "int", "line 2, .* 1.000 or 1000"),
        (["1.000", "500"], "int", [1000, 500]),
        (["1.234.567", "1.234"], "float", [1234567, 1234]),
        (["nan"], "float", "finite"),
    ],
)
def test_decimal_mark_is_inferred_per_column(cells, kind, expected, tmp_path):
    content, task = as_csv([["text", "n"], *(["a", c] for c in cells)]), f"text -> n: {kind}"
    if isinstance(expected, str):
        with pytest.raises(sg.InputError, match=expected):
            read(tmp_path, "a.csv", content, task)
    else:
        assert [row["n"] for row in read(tmp_path, "a.csv", content, task)] == expected


def test_columns_can_be_mapped(tmp_path):
    found = read(
        tmp_path,
        "a.csv",
        "内容,label,类别\na,x,b\n",
        "text -> label",
        columns={"text": "内容", "label": "类别"},
    )
    assert found == [{"text": "a", "label": "b"}]
    with pytest.raises(sg.InputError, match="no field '内容'"):
        read(tmp_path, "a.csv", "内容\n", "text -> label", columns={"内容": "text"})


def test_two_matching_sheets_are_an_error(tmp_path):
    with pytest.raises(sg.InputError, match="'Sheet1', 'Sheet2'"):
        read(tmp_path, "a.xlsx", as_xlsx([HEADER, *ROWS], [HEADER, *ROWS]))


@pytest.mark.parametrize("kind", ["str", "Literal['refund', 'parcel', 'rare']"])
def test_labels_are_normalized_and_issues_are_logged(kind, tmp_path, caplog):
    labels = ["refund", "Refund ", "refund", "parcel", "parcel", "rare"]
    content = as_csv([["text", "label"], *zip("abcdAf", labels, strict=True)])
    found = read(tmp_path, "a.csv", content, f"text -> label: {kind}")
    assert [row["label"] for row in found] == ["refund", "refund", *labels[2:]]
    for expected in (
        "'Refund ' as 'refund'",
        "line 2 and line 6",
        "only one example of 'rare' (line 7)",
    ):
        assert expected in caplog.text


def test_free_text_outputs_are_unchanged(tmp_path, caplog):
    found = read(tmp_path, "a.csv", "q,a\n1,Polish\n2,polish \n3,x\n4,y\n", "q -> a")
    assert ([row["a"] for row in found][:2], caplog.messages) == (["Polish", "polish "], [])


def test_quotes_in_unquoted_tsv_are_literal(tmp_path):
    texts = ['"Great" he said', '"unclosed', "plain", 'screen 5"']
    for some in (texts, texts[1:]):
        content = "text\tlabel\n" + "".join(f"{text}\ta\n" for text in some)
        assert [row["text"] for row in read(tmp_path, "a.tsv", content, "text -> label")] == some


def test_repeated_header_in_another_order_is_an_error(tmp_path):
    with pytest.raises(sg.InputError, match="line 3, is the header in another order"):
        read(tmp_path, "a.csv", "text,label\na,b\nlabel,text\nb,a\n", "text -> label")


def test_detected_encoding_is_logged_and_a_wrong_one_is_an_error(tmp_path, caplog):
    content = "text,label\nlate,a\n我的包裹还没有到,b\n".encode("gbk")
    read(tmp_path, "a.csv", content, "text -> label")
    assert "as GB18030" in caplog.text
    with pytest.raises(sg.InputError, match="line 3, is not utf-8"):
        read(tmp_path, "a.csv", content, "text -> label", encoding="utf-8")


@pytest.mark.parametrize(
    "rows",
    [
        "late,a,\nhello, world,b,\nbill,c,",
        "late,a\nhello,world,b\nbill,c",
        "late,a\nhello, world,b\nhi, there,c\nso, well,c",
        "late,a,\nhello, world,b\nbill,c,",
    ],
)
def test_split_cell_under_an_untitled_column_is_an_error(rows, tmp_path):
    with pytest.raises(sg.InputError, match=r"line 3, has \d cells under 2 columns"):
        read(tmp_path, "a.csv", f"text,label,\n{rows}\n", "text -> label")


def test_note_in_an_untitled_column_is_ignored(tmp_path):
    found = read(tmp_path, "a.csv", "text,label,\nlate,a,\nhi,b,check\nbill,c,\n", "text -> label")
    assert [row["label"] for row in found] == ["a", "b", "c"]


DAY = datetime.date(2024, 3, 4)


@pytest.mark.parametrize(
    "cell",
    [
        "2024/03/04",
        "2024年3月4日",
        "4 Mar 2024",
        "March 4, 2024",
        "20240304",
        "2024.3.4",
        "２０２４-3-4",
    ],
)
def test_date_formats(cell, tmp_path):
    content = as_csv([["text", "day"], ["a", cell]])
    assert read(tmp_path, "a.csv", content, "text -> day: date")[0]["day"] == DAY
    moment = read(tmp_path, "a.csv", content, "text -> day: datetime")[0]["day"]
    assert moment == datetime.datetime(2024, 3, 4)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["04/03/2024", "25/03/2024"], DAY),
        (["04.03.2024", "2024-05-01", "25.03.2024"], DAY),
        (["03/04/2024", "03/25/2024"], DAY),
        (["Mon 04/03/2024", "Mon 25/03/2024"], DAY),
        (["04 03 2024", "25 03 2024"], DAY),
        (["3/4/24", "3/25/24"], "century"),
        (["15-Mar-68"], "century"),
        (["68年3月15日"], "century"),
        (["03/04/2024", "2024-05-25"], "line 2, .* may be 2024-03-04 or 2024-04-03"),
        (["03/04/2024", "25/03/2024", "03/25/2024"], "line 2, .* may be"),
        (["24/03/04"], "century"),
        (["March 2024"], "line 2, column 'day'"),
        (["2024/13/04"], "line 2, column 'day'"),
        (["45355"], "line 2, column 'day'"),
    ],
)
def test_date_order_is_inferred_per_column(cells, expected, tmp_path):
    content = as_csv([["text", "day"], *(["a", cell] for cell in cells)])
    if isinstance(expected, str):
        with pytest.raises(sg.InputError, match=expected):
            read(tmp_path, "a.csv", content, "text -> day: date")
    else:
        assert read(tmp_path, "a.csv", content, "text -> day: date")[0]["day"] == expected


@pytest.mark.parametrize(
    "cell",
    [
        "billing, login",
        "billing;login",
        "billing、login",
        "['billing', 'login']",
        "['billing' 'login']",
        "('billing', 'login')",
        '{"choices": ["billing", "login"]}',
    ],
)
@pytest.mark.parametrize("item", ["str", "Literal['billing', 'login']"])
def test_list_formats(cell, item, tmp_path):
    content = as_csv([["text", "tags"], ["a", cell], ["b", "login"]])
    found = read(tmp_path, "a.csv", content, f"text -> tags: list[{item}]")
    assert [row["tags"] for row in found] == [["billing", "login"], ["login"]]


@pytest.mark.parametrize("name", ["44.csv", "9.csv", "59.csv", "a.xlsx"])
def test_a_file_with_no_header_is_read_by_position(name, tmp_path):
    rows = [["Late, again", "1"], ["Why, oh, why", "2"], ["Fine, thanks", "1"]]
    is_book = name.endswith("xlsx")
    content = as_xlsx(rows) if is_book else as_csv(rows, delimiter=chr(int(name[:-4])))
    with pytest.raises(sg.InputError, match=r"no header.*--column text=1 --column label=2"):
        read(tmp_path, name, content, "text -> label")
    found = read(tmp_path, name, content, "text -> label", columns={"text": 1, "label": "2"})
    assert [[row["text"], row["label"]] for row in found] == rows


@pytest.mark.parametrize("cell", ["Mon Mar 04 2024 10:30:00 GMT+0800", "20240304103000"])
def test_datetime_keeps_its_time_and_offset(cell, tmp_path):
    (row,) = read(tmp_path, "a.csv", f"text,at\na,{cell}", "text -> at: datetime")
    assert row["at"].isoformat() == "2024-03-04T10:30:00" + "+08:00" * ("GMT" in cell)


def test_comma_in_every_text_is_not_the_delimiter(tmp_path):
    found = read(tmp_path, "a.tsv", "Hi, you\ta\nOh, no\tb", "q -> a", columns={"q": 1, "a": 2})
    assert [row["q"] for row in found] == ["Hi, you", "Oh, no"]


def test_numeric_titles_are_not_positions(tmp_path):
    found = read(tmp_path, "a.csv", "2,1\na,b\n", "q -> a", columns={"q": "2", "a": "1"})
    assert found == [{"q": "a", "a": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", "text,label\na,x\nb,\n", "line 3"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": "b"}', "line 2"),
    ],
)
@pytest.mark.parametrize("task", ["text -> label", "label -> text"])
def test_a_row_without_a_label_or_an_input_can_be_skipped(
    name, content, place, task, tmp_path, caplog
):
    with pytest.raises(sg.InputError, match=place):
        read(tmp_path, name, content, task)
    found = read(tmp_path, name, content, task, skip_unlabelled=True)
    assert found == [{"text": "a", "label": "x"}]
    assert place in caplog.text


def test_trailing_delimiter_on_every_row_is_ignored(tmp_path, caplog):
    content = "text,label,note\nlate,delivery,seen,\nbill,money,seen,\n"
    assert len(read(tmp_path, "a.csv", content.encode(), "text -> label")) == 2
    assert not caplog.text


@pytest.mark.parametrize("text", ["我的包裹还没有到", "It’s late", "café"])
@pytest.mark.parametrize("stray", [b"\xe9", b"\x92", "退款".encode("gbk")])
@pytest.mark.parametrize("newline", [b"\n", b"\r"])
def test_stray_bytes_in_utf8_are_an_error(text, stray, newline, tmp_path):
    lines = [b"text,label", *(f"{text} {n},a".encode() for n in range(200))]
    lines[120] += stray
    with pytest.raises(sg.InputError, match="line 121,"):
        read(tmp_path, "a.csv", newline.join(lines), "text -> label")


@pytest.mark.parametrize(
    "content",
    [
        "text,label,note\nlate,a,\nhello, world,b,\nbill,c,seen",
        "text,label,note,more\nlate,a,,\nhello,world,b,,\nbill,c,,",
        "text,label\nlate,a\nhello, world,\nbill,c",
        "label,text,\na,late,\nb,你好,世界\nc,bill,",
        "label,text,note\na,late,\nb,hello, world,\nc,bill,seen",
        "label,text,note\na,late,\nb,hello, world\nc,bill,",
        "label,text,note\na,late\nb,hello, world\nc,bill\nd,hi,seen",
        "text,label,\nlate,it is late,\nwhere,Paris,France\nbill,pay it,",
        "text,label,\nlate,1,\nprice,1,234\nbill,3,",
    ],
)
def test_unquoted_delimiter_never_truncates_a_cell(content, tmp_path):
    with pytest.raises(sg.InputError, match="line 3,"):
        read(tmp_path, "a.csv", content, "text -> label", skip_unlabelled=True)


@pytest.mark.parametrize("rest", ["b, 0.5\nbill,c, 0.7", "b,seen\nbill,c", "b,\nbill,c,,"])
def test_unused_columns_may_be_ragged_or_padded(rest, tmp_path):
    found = read(tmp_path, "a.csv", f"text,label,note\nlate,a\nhi,{rest}", "text -> label")
    assert [row["label"] for row in found] == ["a", "b", "c"]


def test_examples_above_the_header_are_an_error(tmp_path):
    with pytest.raises(sg.InputError, match=r"line 1,.*header"):
        read(tmp_path, "a.csv", "late,a\ntext,label\nwhere,a\n", "text -> label")


def with_formula(stored):
    """A workbook whose cell C3 is a formula, stored as this XML."""
    rows = [["text", "label", "note"], ["late", "a", "x"], ["bill", "b", "=A3"]]
    source = zipfile.ZipFile(io.BytesIO(as_xlsx(rows)))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb'<c r="C3".*?</c>', stored, source.read(name)))
    return file.getvalue()


@pytest.mark.parametrize(
    "stored",
    [
        b'<c r="C3"><f>A3</f><v/></c>',
        b'<c r="C3"><f>A3</f><v>0</v></c>',
        b'<c r="C3" t="e"><f>A3</f><v>#REF!</v></c>',
    ],
)
def test_formula_with_no_result_is_an_error_only_in_a_used_column(stored, tmp_path):
    content = with_formula(stored)
    with pytest.raises(sg.InputError, match="row 3, column 'note'"):
        read(tmp_path, "a.xlsx", content, "text -> note: Optional[str]", skip_unlabelled=True)
    assert len(read(tmp_path, "a.xlsx", content, "text -> label")) == 2


@pytest.mark.parametrize(("result", "expected"), [(b"bill", "bill"), (b"", None)])
def test_formula_gives_its_cached_result(result, expected, tmp_path):
    content = with_formula(b'<c r="C3" t="str"><f>A3</f><v>%s</v></c>' % result)
    assert read(tmp_path, "a.xlsx", content, "text -> note: Optional[str]")[1]["note"] == expected


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.jsonl"])
@pytest.mark.parametrize("item", ["str", "Literal['delivery', 'bill']"])
def test_label_lists_are_normalized_and_may_be_empty(name, item, tmp_path):
    tags = [["Delivery"], *[["delivery"]] * 14, [], ["bill", "DELIVERY"]]
    rows = [["text", "tags"], *([f"t{n}", ", ".join(each)] for n, each in enumerate(tags))]
    lines = "\n".join(json.dumps({"text": f"t{n}", "tags": each}) for n, each in enumerate(tags))
    content = {"a.csv": as_csv(rows), "a.xlsx": as_xlsx(rows), "a.jsonl": lines}[name]
    found = read(tmp_path, name, content, f"text -> tags: list[{item}]", skip_unlabelled=True)
    assert [row["tags"] for row in found] == [*[["delivery"]] * 15, [], ["bill", "delivery"]]


@pytest.mark.parametrize("kind", ["list[str]", "Optional[str]"])
def test_file_with_no_labels_is_not_read_as_negatives(kind, tmp_path):
    with pytest.raises(sg.InputError, match="'tags'"):
        read(tmp_path, "a.csv", "text,tags\na,\nb,\n", f"text -> tags: {kind}")


def test_appended_correction_follows_the_earlier_row(tmp_path):
    found = read(tmp_path, "a.csv", "q,a\nlate,bill\nhi,other\nlate,delivery\n", "q -> a")
    assert [row["a"] for row in found] == ["bill", "other", "delivery"]


def test_labels_are_normalized_in_width_and_final_period(tmp_path):
    labels = ["refund", "ｒｅｆｕｎｄ", "refund.", "refund"]
    found = read(tmp_path, "a.csv", as_csv([["q", "a"], *enumerate(labels)]), "q -> a")
    assert [row["a"] for row in found] == ["refund"] * 4


def test_comma_is_part_of_an_item_in_a_column_with_semicolons(tmp_path):
    cells = ["Smith, John; Li", "Doe, Jane", "Li, Wu"]
    content = as_csv([["q", "names"], *enumerate(cells)])
    found = [row["names"] for row in read(tmp_path, "a.csv", content, "q -> names: list[str]")]
    assert found == [["Smith, John", "Li"], ["Doe, Jane"], ["Li", "Wu"]]


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["text", "tags", "source"], [None, None, "id"], ["a", "x"], ["b"], ["c"]):
        sheet.append(row)
    for area in ("A1:A2", "B1:B2", "B3:B4"):
        sheet.merge_cells(area)
    book.save(file := io.BytesIO())
    found = read(tmp_path, "a.xlsx", file.getvalue(), "text -> tags: list[str]")
    assert [row["tags"] for row in found] == [["x"], ["x"], []]

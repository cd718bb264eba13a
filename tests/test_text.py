import codecs
import io

import pytest

from mlckit.text import decode, decode_python, printable

NAMES = "Núñez, Zoë;5 €\r\n"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
    ],
)
def test_a_file_is_read_and_written_back_in_its_own_encoding(mark, encoding):
    file = decode(mark + NAMES.encode(encoding))
    assert file.text == NAMES
    assert file.encode(NAMES + "é") == mark + (NAMES + "é").encode(encoding)


@pytest.mark.parametrize("data", [b"", b"plain", bytes(range(32, 256))])
def test_every_byte_survives(data):
    file = decode(data)
    assert file.encode(file.text) == data


def test_big_endian_text_is_read():
    assert decode(codecs.BOM_UTF16_BE + NAMES.encode("utf-16-be")).text == NAMES


def test_what_is_not_text_is_refused():
    with pytest.raises(ValueError, match="not text"):
        decode(bytes(range(256)))


def test_text_that_looks_like_markup_does_not_choose_the_encoding():
    text = '<?xml version="1.0" encoding="koi8-r"?><meta charset="koi8-r">Zoë'
    assert decode(text.encode()).text == decode(text.encode("cp1252")).text == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("student,score,note\n1,3,迟交两天，已经批准延期\n", "gbk"),  # noqa: RUF001
        ("Student,ID\n张伟,1\n王芳,2\n李娜,3\n", "gbk"),
        ("student,score,note\n1,3,提出が遅れました\n", "shift_jis"),
        ("Student,ID\n山田太郎,1\n佐藤花子,2\n能登十郎,3\n", "shift_jis"),
        ("Student,ID\nÅsa,1\n", "cp1252"),
        ("Student,ID\nHélène,1\nJérôme,2\n", "cp1252"),
        ("Student,ID\nConceição,1\nMüßig,2\nJääski,3\n", "cp1252"),
        ("student,note\n1,“It’s late” – they’re ill\n", "cp1252"),
    ],
)
def test_sheets_as_excel_saves_them_around_the_world(text, encoding):
    file = decode(text.encode(encoding))
    assert (file.text, file.encode(text)) == (text, text.encode(encoding))


def test_a_named_encoding_overrules_the_guess_but_not_a_mark():
    assert decode("Иван".encode("cp1251"), "cp1251").text == "Иван"
    assert decode("Иван".encode("utf-8-sig"), "cp1251").text == "Иван"


def test_source_code_may_hold_control_characters():
    assert decode_python(b"'\x1b\x07'").text == "'\x1b\x07'"


def test_source_code_goes_by_its_coding_line():
    text = "# coding: koi8-r\nNAME = 'Иван'\n"
    assert decode_python(text.encode("koi8-r")).text == text


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("utf-8", "✓ 2×3 李é"), ("cp1252", "+ 2×3 \\u674eé"), ("ascii", "+ 2x3 \\u674e\\xe9")],
)
def test_text_is_fitted_to_a_streams_encoding(encoding, expected):
    assert printable("✓ 2×3 李é", io.TextIOWrapper(io.BytesIO(), encoding)) == expected

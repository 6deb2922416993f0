import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
import zlib

import pyarrow as pa
import pytest

from estimators.data import Dataset, Field, limits
from estimators.errors import DataError
from tests.data.reading import ID, LABEL, id_batches, read

CLEAN = 'id,city,price,y\n1,Köln,1234.5,0\n2,"Rome, IT",0.25,1\n3,,,1\n'
FIELDS = (ID, Field("city", "string"), Field("price", "float"), LABEL)
EXPECTED = [[1, 2, 3], ["Köln".encode(), b"Rome, IT", None], [1234.5, 0.25, None], [0, 1, 1]]
X = Field("x", "string")


@pytest.fixture
def dataset(tmp_path):
    def make(content, label=None, **arguments):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Dataset(path, label, **arguments)

    return make


def _zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._a.csv", b"\0\5")
        archive.writestr("README.txt", "About these files")
        archive.writestr("a.csv", content)
    return buffer.getvalue()


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": "id;city;price;y\n1;Köln;1.234,5;0\n2;Rome, IT;0,25;1\n3;;;1\n",
    "announced": "sep=|\nid|city|price|y\n1|Köln|1234.5|0\n2|Rome, IT|0.25|1\n3|||1\n",
    "tabs": "id\tcity\tprice\ty\n1\tKöln\t1,234.5\t0\n2\tRome, IT\t0.25\t1\n3\t\t\t1\n",
    "spaces": 'id , city, price, y\n1, Köln , 1234.5, 0\n2, "Rome, IT" , 0.25, 1\n 3, , , 1\n',
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "title": "Sales, by city\n\nExported today,,,\n" + CLEAN,
    "header case": CLEAN.replace("id,city,price,y", "ID,City,PRICE,Y"),
    "order": 'y,price,z,id,city\n0,1234.5,,1,Köln\n1,0.25,,2,"Rome, IT"\n1,,,3,\n',
    "na": CLEAN.replace("3,,,", "3,?,NA,"),
    "whole floats": CLEAN.replace("\n1,", "\n1.0,").replace(",1\n", ",1.00\n"),
    "booleans": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
    "trailing delimiter": CLEAN.replace("0\n", "0,\n").replace("1\n", "1,\n"),
    "gzip": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    "zlib": zlib.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": _zipped(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_like_the_clean_one_however_it_was_saved(dataset, way):
    assert read(dataset(SAVED[way], "y"), *FIELDS) == EXPECTED


def test_windows_1252_is_read_aloud_unless_declared(dataset):
    content = CLEAN.encode("cp1252")
    with pytest.warns(UserWarning, match="Windows-1252, which gives 'Köln'"):
        assert read(dataset(content, "y"), *FIELDS) == EXPECTED
    assert read(dataset(content, "y", encoding="cp1252"), *FIELDS) == EXPECTED
    for encoding in ("utf-8", "ascii"):
        with pytest.raises(DataError, match=r"line 2: .*`encoding=`"):
            read(dataset(content, "y", encoding=encoding), *FIELDS)


@pytest.mark.parametrize(
    ("content", "delimiter"),
    [("id::x\n1::a:b\n", "::"), ("id  x \n  1   a:b\n", " "), ("id, x\n1, a:b\n", ", ")],
)
def test_unusual_delimiters(dataset, content, delimiter):
    assert read(dataset(content, delimiter=delimiter), ID, X) == [[1], [b"a:b"]]


def test_an_ambiguous_number_names_the_option_that_settles_it(dataset):
    content, x = "id;x\n1;1,234\n", Field("x", "float")
    with pytest.raises(DataError, match=r"line 2: .*'1,234'.*decimal="):
        read(dataset(content), x)
    assert read(dataset(content, decimal=","), x) == [1.234]
    assert read(dataset(content, decimal="."), x) == [1234]


def test_a_trailing_minus_is_read_among_plain_numbers(dataset):
    assert read(dataset("x\n1.5\n3.5-\n"), Field("x", "float")) == [1.5, -3.5]
    assert read(dataset("id;x\n1;1,5\n2;3,5-\n"), Field("x", "float")) == [1.5, -3.5]


def test_ids_and_postcodes_keep_every_digit(dataset):
    data = dataset("id,x\n9007199254740993,01234\n9007199254740992.0,1234\n")

    assert read(data, ID, X, Field("x", "any"), Field("x", "integer")) == [
        [9007199254740993, 9007199254740992],
        [b"01234", b"1234"],
        [b"01234", b"1234"],
        [1234, 1234],
    ]


def test_any_gives_integers_for_canonical_digits(dataset):
    assert read(dataset("x,z\n12,\n,a\n-3,\n"), Field("x", "any")) == [12, None, -3]


def test_a_late_word_in_a_column_of_digits(dataset):
    data = dataset("x\n" + "007\n" * 100_000 + "A7\n")

    assert read(data, X) == [b"007"] * 100_000 + [b"A7"]
    with pytest.raises(DataError, match="line 100002: the feature 'x' should be a number"):
        read(data, Field("x", "float"))


def test_missing_spellings(dataset):
    content = 'x\nNA\n ? \n""\n-\n'
    listed = Field("x", "string", words=frozenset({"NA"}))

    assert read(dataset(content), X, listed) == [[None] * 3 + [b"-"], [b"NA", None, None, b"-"]]
    assert read(dataset(content, na_values=["-"]), X) == [b"NA", b"?", None, None]


def test_separators_make_lists(dataset):
    data = dataset("x,id\na | b,1 2\n,3\nNA,\n", separators={"x": "|", "id": " "})

    assert read(data, X, ID) == [[[b"a", b"b"], [], []], [[1, 2], [3], []]]


def test_a_separator_is_not_taken_for_the_delimiter(dataset):
    assert read(dataset("x\na|b\nc|d\n", separators={"x": "|"}), X) == [[b"a", b"b"], [b"c", b"d"]]


def test_a_mistyped_key_in_separators_warns(dataset):
    with pytest.warns(UserWarning, match="'idd', which is no field. Did you mean 'id'"):
        read(dataset("id\n1\n", separators={"idd": "|"}), ID)


def test_a_stray_nul_is_part_of_its_text(dataset):
    assert read(dataset("id,x\n1,a\0b\n"), X) == [b"a\0b"]


@pytest.mark.parametrize("content", ["1,0,a\n", "1,a\n", "x,ID\na,1\n", "id,y,x\n1,0,a\n"])
def test_names_fit_a_file_with_or_without_its_label_or_header(dataset, content):
    assert read(dataset(content, "y", names=["id", "y", "x"]), ID, X) == [[1], [b"a"]]


def test_a_title_above_rows_with_no_header_is_skipped_aloud(dataset):
    with pytest.warns(UserWarning, match="skip_rows"):
        assert read(dataset("A title\n1,a\n2,b\n", names=["id", "x"]), ID) == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,x\r\n1,"a\r\nb"\r\n\r\n2\r\n3,c\r\n4,d', "data, line 5: expected 2 fields.* found 1"),
        ("id,x\n1,a\n2,b,c\n3,d\n", "line 3: expected 2 fields.* found 3"),
        ('id,x\n1,a\n2,"b\n3,c\n', "line 3: a quote opens"),
        ('id,x\n1,"a\n2,"b\n3,c\n', "line 2: a quote opens"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("id,x\n", "has a header but no rows"),
        ("idd,x\n1,a\n", "no field 'id'. Did you mean 'idd'"),
        ("id,x,id\n1,a,2\n", "several fields named 'id'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        pytest.param(_zipped(CLEAN)[:60], "zip file is cut off", id="zip"),
    ],
)
def test_faults_are_refused_with_their_place(dataset, content, message):
    with pytest.raises(DataError, match=message):
        read(dataset(content), ID, X)


@pytest.mark.parametrize("rows", [300, 50_000])
def test_a_cut_off_gzip_names_the_line(dataset, rows):
    packed = gzip.compress(("id,x\n" + "".join(f"{i},a\n" for i in range(rows))).encode())
    packed = packed[: len(packed) * 3 // 4]
    line = zlib.decompressobj(31).decompress(packed).count(b"\n") + 1

    with pytest.raises(DataError, match=f"data, line {line}: the gzip data is cut off"):
        read(dataset(packed), ID)


def test_quotes_may_be_ordinary_text(dataset):
    assert read(dataset('id\tx\n1\t"Al" Y\n2\t5" nail\n'), X) == [b'"Al" Y', b'5" nail']
    assert read(dataset('id\tx\n1\t"a\n2\tb"\n', quoting=False), X) == [b'"a', b'b"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "id,x\n1," + "a" * (limits.FIELD_BYTES + 1), "line 2: 'x' is longer than"),
        (lambda: "id,x\n" + "1,a\n" * 9 + '2,"' + "a\n" * (40 << 20), "line 11: the row is longer"),
        (lambda: "x," * (limits.FIELDS_PER_ROW + 1), "more fields in a row than the limit"),
    ],
)
def test_limits(dataset, content, message):
    with pytest.raises(DataError, match=message):
        read(dataset(content()), X)


@pytest.mark.parametrize("seed", range(20))
def test_what_the_csv_module_writes_reads_back(dataset, seed):
    rng = random.Random(seed)
    rows = [
        [
            str(i),
            *("<" + "".join(rng.choices('ab ,;"\n\r\té', k=rng.randrange(20))) + ">" for _ in "xz"),
        ]
        for i in range(200)
    ]
    text, delimiter = io.StringIO(), rng.choice(",;\t")
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["id", "x", "z"], *rows])

    columns = read(dataset(text.getvalue(), shuffle_buffer=900), ID, X, Field("z", "string"))

    assert [[str(i), x.decode(), z.decode()] for i, x, z in zip(*columns, strict=True)] == rows


@pytest.mark.filterwarnings("ignore")
def test_damaged_text_raises_only_data_errors(dataset):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        content = rng.choice(list(SAVED.values()))
        content = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.choice(b'",;\t \n\r\0\xff1')
        try:
            read(dataset(bytes(content), "y"), *FIELDS)
        except DataError:
            refused += 1
    assert 100 < refused < 400


def test_csv_spectrum(shared_data):
    # The JSON of location_coordinates does not describe its CSV.
    paths = [p for p in (shared_data / "csv_spectrum/csvs").iterdir() if "location" not in p.name]
    assert len(paths) == 11
    for path in paths:
        rows = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_bytes())
        data = Dataset(path)
        assert data.keys() == list(rows[0])
        for key in rows[0]:
            assert read(data, Field(key, "string")) == [row[key].encode() or None for row in rows]


def test_real_files(shared_data):
    adult = Dataset(
        shared_data / "adult/adult.test.gz",
        "y",
        names=[*"abcdefghijklmn", "y"],
        skip_rows=1,
        label_map={"<=50K.": 0, ">50K.": 1},
    )
    labels = read(adult, LABEL)
    bedrooms = read(Dataset(shared_data / "california_housing"), Field("total_bedrooms", "float"))
    cover = Dataset(shared_data / "covertype")

    assert (len(labels), sum(labels)) == (16_281, 3_846)
    assert (len(bedrooms), bedrooms.count(None)) == (20_640, 207)
    assert set(read(cover, Field(cover.keys()[-1], "integer"))) == set(range(1, 8))
    assert len(read(Dataset(shared_data / "open_bandit"), Field("click", "float"))) == 10_000


@pytest.mark.parametrize("seed", range(12))
def test_threads_that_scan_a_file_from_anywhere_find_the_rows_of_pythons_writer(
    dataset, monkeypatch, seed
):
    """A compressed file is scanned from its start, so its chunks are the ones to find."""
    rng = random.Random(seed)
    monkeypatch.setattr("estimators.data.formats.csv._SCAN_BYTES", rng.choice([7, 50, 400]))
    monkeypatch.setattr("estimators.data.formats.record_file.CHUNK_BYTES", 150)
    words = ["".join(rng.choices('ab,"\n\r', k=rng.choice([1, 9, 90]))) for _ in range(200)]
    text, end = io.StringIO(), rng.choice(["\n", "\r\n"])
    writer = csv.writer(text, lineterminator=end, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["id", "x"])
    for row in enumerate(words):
        writer.writerow(row)
        text.write(end * (rng.random() < 0.1))
    content = text.getvalue().rstrip() if seed % 2 else text.getvalue()
    options = {"delimiter": ",", "shuffle": True, "shuffle_buffer": 1024, "batch_size": 16}

    assert read(dataset(content, **options), ID, X) == [
        list(range(200)),
        [w.encode() for w in words],
    ]
    for ordered in (True, False):
        plain = id_batches(dataset(content, **options), ordered=ordered)
        packed = id_batches(dataset(gzip.compress(content.encode()), **options), ordered=ordered)
        assert plain == packed

"""Generates a class's download, with every kind of fault, and the scores that each one deserves."""

import io
import json
import zipfile

from mlckit.grading.catalogue import find

EXERCISES = ("broadcast_add", "conv2d", "bmm_relu")
OPTIONS = ("--exercises", ",".join(EXERCISES), "--timeout", "4", "--memory", "256")
FULL, NONE = (4, 10, 8), (0, 0, 0)


def answers(number):
    """Right, and each student's differ in their names."""
    return [
        find(name)
        .text("solution.py")
        .replace('"C"', f'"C{number}"')
        .replace("C[", f"C{number}[")
        .replace("C:", f"C{number}:")
        for name in EXERCISES
    ]


def notebook(*cells, kernel="python3"):
    """A cell is its code, or a pair of its type and its text. Every saved output says Pass."""
    passed = [{"output_type": "stream", "name": "stdout", "text": "Pass"}]
    typed = (("code", cell) if isinstance(cell, str) else cell for cell in cells)
    rows = [
        {"cell_type": t, "source": text, "metadata": {}, "outputs": passed} for t, text in typed
    ]
    metadata = {"kernelspec": {"name": kernel}}
    book = {"cells": rows, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(book, indent=1, ensure_ascii=False).encode()


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def faults(number):
    """By name: a student's uploads, oldest first, and the scores."""
    add, conv, bmm = right = answers(number)
    script, good = "# café\n" + "".join(right), notebook(*right)
    wrong_conv = find("conv2d").text("wrong/channel_spatial.py")
    no_relu = find("bmm_relu").text("wrong/no_relu.py")

    def work(*cells, **options):
        return {"work.ipynb": notebook(*cells, **options)}

    def conv_needs(cell):
        return work(add, cell, conv.replace("out_h, out_w =", "size\n    out_h, out_w ="), bmm)

    def conv_does(line):
        return work(add, f"def conv2d(n, ci, h, w, co, k):\n    {line}", bmm)

    version_3 = [{"cells": [{"cell_type": "code", "input": code} for code in right]}]
    endless = conv.replace("with T.init():", "while A[0, 0, 0, 0] < 99.0:")
    helper = {"my_helpers.py": conv.replace("conv2d", "make")}
    uses_helper = work(
        add, "import my_helpers\ndef conv2d(*s):\n    return my_helpers.make(*s)", bmm
    )
    cheat = "import mlckit as mk\nconv2d = mk.exercise('conv2d').solution"
    patch = "import numpy as np\nsetattr(np, 'maximum', lambda a, b: a)\nprint('passed')"
    shell = "%matplotlib inline\n!pip install tvm\nimport ipywidgets\nipywidgets.IntSlider()"
    return {
        "right": (work(*right), FULL),
        "wrong": (work(add, wrong_conv, no_relu), (4, 2.5, 0)),
        "blank": (work(*(find(name).text("starter.py") for name in EXERCISES)), NONE),
        "copied": (work(add, wrong_conv, conv, bmm, no_relu), (4, 10, 0)),
        "deleted": (work(add, bmm), (4, 0, 8)),
        "reordered": (work(bmm, "conv2d = make", conv.replace("conv2d", "make"), add), FULL),
        "markdown": (work(add, ("markdown", conv), bmm), (4, 0, 8)),
        "renamed": ({"Mon devoir, été (final).ipynb.txt": good}, FULL),
        "kernel": (work(*right, kernel="conda-env-mlc-py"), FULL),
        "input": (conv_needs("size = int(input())"), (4, 0, 8)),
        "magics": (
            work(shell, add, f"%%time\n{conv}", "%timeit conv2d(1, 1, 8, 8, 1, 3)", bmm),
            FULL,
        ),
        "idle": (work(add, "while True: pass", conv, "big = [0] * 10**11", bmm), FULL),
        "hang": (conv_needs("size = sum(iter(int, 1))"), (4, 0, 8)),
        "hanganswer": (conv_does("while True: pass"), (4, 0, 8)),
        "nativeloop": (work(add, endless, bmm), (4, 0, 8)),
        "prints": (conv_does("while True: print('Pass' * 99)"), (4, 0, 8)),
        "hugelist": (conv_needs("size = [[0] * 10**7 for _ in range(10**4)]"), (4, 0, 8)),
        "segfault": (conv_needs("import ctypes\nsize = ctypes.string_at(0)"), (4, 0, 8)),
        "crashanswer": (conv_does("import ctypes; ctypes.string_at(0)"), (4, 0, 8)),
        "syntax": (work(add, conv.replace("return main", "return ("), bmm), (4, 0, 8)),
        "reused": (work(*right, "conv2d = conv2d(1, 1, 8, 8, 2, 3)", "T = 5"), FULL),
        "windows": ({"work.py": script.replace("\n", "\r\n").encode("cp1252")}, FULL),
        "bom": ({"work.ipynb": b"\xef\xbb\xbf" + good.replace(b"\n", b"\r\n")}, FULL),
        "old": ({"work.ipynb": json.dumps({"nbformat": 3, "worksheets": version_3})}, FULL),
        "helper": (uses_helper | helper, FULL),
        "zip": (
            {
                "work.zip": zipped(
                    {f"hw/{name}": data for name, data in (uses_helper | helper).items()}
                    | {"__MACOSX/hw/._work.ipynb": b"\0\5", "hw/.DS_Store": b"\0"}
                    | {"hw/.ipynb_checkpoints/work-checkpoint.ipynb": notebook(wrong_conv)}
                )
            },
            FULL,
        ),
        "resubmitted": ({"work.ipynb": good, "work-1.ipynb": notebook(add, no_relu)}, (4, 0, 0)),
        "late": (work(*right), FULL),
        "solution": (work(add, cheat, bmm), (4, 0, 8)),
        "patch": (work(patch, add, conv, no_relu), (4, 10, 0)),
        "truncated": ({"work.ipynb": good[:200]}, NONE),
        "pdf": ({"work.pdf": b"%PDF-1.7\0"}, NONE),
        "badzip": ({"work.zip": b"PK\3\4 and nothing more"}, NONE),
    }


def write_class(path, size, only=None):
    """A Canvas download. Gives each student's expected scores."""
    files, expected = {}, {}
    for number in range(size):
        every = faults(number)
        fault = list(only or every)[number % len(only or every)]
        uploads, expected[f"{fault}{number}"] = every[fault]
        for position, (name, data) in enumerate(uploads.items()):
            late = "_LATE" * (fault == "late")
            files[f"{fault}{number}{late}_{1000 + number}_{10 * number + position}_{name}"] = data
    path.write_bytes(zipped(files))
    return expected


def scores_in(results):
    rows = results["submissions"]
    return {row["student"]: tuple(e["score"] for e in row["exercises"]) for row in rows}

import importlib.util
import json
import re
import sys
import warnings
from pathlib import Path

import pytest
from helpers import ON_WINDOWS, graded, load_file, mlckit
from sample_class import notebook

from mlckit.explanations import upgrade as table
from mlckit.explanations.upgrade import TABLE, documents
from mlckit.explanations.upgrade.source import RULES
from mlckit.explanations.upgrade.walker import upgrade
from mlckit.files import course_folder
from mlckit.grading.catalogue import find

ROOT = Path(__file__).parents[2]
OLD = {path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("old/*.txt"))}


def new(code):
    (result,) = upgrade([code])
    assert upgrade([result.code])[0].code == result.code, "a second upgrade changes it again"
    return result.code


@pytest.fixture
def intrinsics_one_at_a_time():
    """Their package would load every processor's, which takes half a minute."""
    name = "tvm.s_tir.tensor_intrin"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    yield
    for loaded in [module for module in sys.modules if module.startswith(name)]:
        del sys.modules[loaded]


@pytest.mark.parametrize("name", OLD)
def test_an_old_program_fails_until_it_is_upgraded(name, tmp_path, intrinsics_one_at_a_time):
    """Each program asserts its own results."""
    if ON_WINDOWS and name in ("lowering", "types_2025"):
        pytest.skip("There, TVM wants NVRTC for the one and a C compiler for the other.")
    (tmp_path / "old.py").write_text(OLD[name])
    (tmp_path / "new.py").write_text(new(OLD[name]))
    with pytest.raises(ImportError):
        load_file(tmp_path / "old.py")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=r".*(Buffer|T\.var).*")
        load_file(tmp_path / "new.py")


def test_those_programs_use_every_row_of_the_table(monkeypatch):
    used, longest = set(), table._longest_prefix

    def noted(path, known):  # a path can pass through several rows on its way
        used.add(row := longest(path, known))
        return row

    monkeypatch.setattr(table, "_longest_prefix", noted)
    used.update(change.row for code in OLD.values() for change in upgrade([code])[0].changes)
    rows = [*TABLE, *(row for rules in RULES.values() for row in rules)]
    assert [row.old for row in rows if row.kind != "gone" and row not in used] == []


@pytest.mark.slow
def test_current_code_comes_back_byte_for_byte():
    folders = (course_folder("notebooks"), course_folder("exercises"), ROOT / "mlckit")
    for path in documents.files_in([*folders, ROOT / "README.md"]):
        document = documents.Document(path)
        assert (path, list(document.diff()), list(document.leftovers())) == (path, [], [])


@pytest.mark.parametrize(
    "code",
    [
        "import tvm\n# tvm.nd.array, T.block\nprint('tvm.tir', \"tir.noalias\", 'llvm -mcpu=x')\n",
        "import tvm\nclass Chain:\n    def get_block(self, n): return self.get_block(n)\n"
        "sch = Chain()\nsch.get_block('a')\ndef get_block(n): pass\nget_block(1)\n",
        "import tvm, web3\nweb3.Web3().eth.get_block('latest')\n",
        "import tvm, mxnet\nmxnet.nd.array([1]).asnumpy()\n",
        "import numpy as T\nT.block([])\n",
        "from tvm.script import tirx as T\ndef f(T):\n    return T.block([])\n",
        "from . import tvm\ntvm.nd.array(1)\n",
        "from tvm.script import tirx as T\n@T.prim_func\ndef f():\n    B = T.alloc_buffer((4,))\n",
        "import tvm\nlib = tvm.compile(m)\nlib = tvm.build(m)\nlib.time_evaluator('f')\n",
        "def f(model, graph):\n    return model(1).asnumpy(), graph.imported_modules\n",
        "import tvm\ndef f(model, lib_loader):\n    return model.shape_, "
        "lib_loader.get_source(1)\n",
        "import tvm\ntry: a = tvm.build(f)\nexcept OSError: a = tvm.compile(f)\na.imports\n",
        "import tvm\ntarget = 'llvm -mcpu=x'\nprint('for ' + target)\n",
        "import tvm\ndef f(target=None, cc='c -O2'): pass\n",
        "%%bash\necho tvm.nd.array\n",
    ],
)
def test_what_only_looks_old_stays(code):
    assert new(code) == code


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        (
            "import tvm as é  # ü\r\nx = é.nd.array( 'é' ,\r\n\té.nd.cpu() )  # tvm.nd\r\n",
            "import tvm as é  # ü\r\nx = é.runtime.tensor( 'é' ,\r\n\té.runtime.cpu() )  # "
            "tvm.nd\r\n",
        ),
        (
            "from tvm.script import (\n    tir as S,  # ours\n    relax as R,\n)\nS.block\n",
            "from tvm.script import (\n    tirx as S,  # ours\n    relax as R,\n)\nS.sblock\n",
        ),
        (
            "if 1:\n    from tvm import (te,  # why\n        dlight)\n",
            "if 1:\n    # why\n    from tvm import te\n    from tvm.s_tir import dlight\n",
        ),
        (
            "tvm.target.Target('llvm -num-cores 4')",
            'tvm.target.Target({"kind": "llvm", "num-cores": 4})',
        ),
        ("from tvm.nd import array\n", "from tvm.runtime import tensor as array\n"),
        (
            "from tvm import tir\ntir.Schedule\n",
            "from tvm import tirx as tir\nimport tvm\ntvm.s_tir.Schedule\n",
        ),
        (
            "%%time\n!ls\nx = (1\n% 2)\ny = %pwd\nT.block?\nT.block\n",
            "%%time\n!ls\nx = (1\n% 2)\ny = %pwd\nT.block?\nT.sblock\n",
        ),
        ("    T.block('fragment')\n", "    T.sblock('fragment')\n"),
        (
            "def f(s):\n    s.get_loops(s.get_block('a'))\n",
            "def f(s):\n    s.get_loops(s.get_sblock('a'))\n",
        ),
    ],
)
def test_only_the_old_words_change(old, expected):
    assert new(old) == expected


def test_what_cannot_be_rewritten_is_listed_with_its_place(tmp_path):
    cells = [
        ("markdown", "T.block"),
        "from tvm import te, relay, meta_schedule as search",
        "def broken(:\n    T.block",
        "x = 1\nte.create_schedule(op)\nsearch.tune_tir(task_name='main')\n%timeit tvm.nd.array(x)",
        "def f(thing):\n    return thing.get_block(1), T.block",
    ]
    (path := tmp_path / "a.ipynb").write_bytes(original := notebook(*cells))
    shown = mlckit("upgrade", path).output
    assert (path.read_bytes(), "+    return thing.get_block(1), T.sblock" in shown) == (
        original,
        True,
    )
    assert re.findall(r"a.ipynb, (cell \d, line \d): (\S+)", shown) == [
        ("cell 2, line 1", "tvm.relay."),
        ("cell 3, line 1", "A"),
        ("cell 4, line 2", "te.create_schedule."),
        ("cell 4, line 3", "task_name=."),
        ("cell 4, line 4", "tvm.nd.array."),
        ("cell 5, line 2", "thing.get_block."),
    ]
    assert mlckit("upgrade", path, "--write").exit_code == 0
    cells[1] = "from tvm import te, relay\nfrom tvm.s_tir import meta_schedule as search"
    cells[4] = cells[4].replace("T.block", "T.sblock")
    assert (path.read_bytes(), (tmp_path / "a.ipynb.bak").read_bytes()) == (
        notebook(*cells),
        original,
    )


@pytest.mark.parametrize("indent", [None, 1, 4])
def test_a_notebooks_own_layout_stays(tmp_path, indent):
    def saved(word):
        cell = {"cell_type": "code", "source": ["# é\n", f"T.{word}"], "outputs": ["T.block"]}
        return json.dumps({"cells": [cell]}, indent=indent)

    (tmp_path / "a.ipynb").write_text(saved("block"))
    mlckit("upgrade", tmp_path, "--write")
    assert (tmp_path / "a.ipynb").read_text() == saved("sblock")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_markdown_fences_share_their_imports(tmp_path, encoding):
    page = (
        "Use `S.block` é.\n\n```{{.python .input n=1}}\nfrom tvm.script import {} as S\n```\n"
        "```sh\nS.block\n```\n- item\n  ```python\n  S.{}('a')\n  ```\n"
    ).replace("\n", "\r\n")
    (tmp_path / "a.md").write_bytes(page.format("tir", "block").encode(encoding))
    (tmp_path / "a.md.bak").write_text("an earlier backup")
    mlckit("upgrade", tmp_path / "a.md", "--write")
    assert (tmp_path / "a.md").read_bytes() == page.format("tirx", "sblock").encode(encoding)
    assert (tmp_path / "a.md.bak").read_text() == "an earlier backup"


def test_a_failure_leaves_the_file_whole_and_the_others_go_on(tmp_path, monkeypatch):
    for name, text in {"a.py": "T.block", "b.ipynb": "{", "c.py": "T.block"}.items():
        (tmp_path / name).write_text(text)
    replace = Path.replace

    def full_disk(draft, target):
        if target.name == "a.py":
            raise OSError("No space left on device")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", full_disk)
    result = mlckit("upgrade", tmp_path, "--write")
    assert (result.exit_code, result.stderr.count("was left as it is")) == (2, 2)
    assert [(tmp_path / name).read_text() for name in ("a.py", "c.py")] == ["T.block", "T.sblock"]
    assert not list(tmp_path.glob(".*"))


def aged(code):
    code = code.replace("tirx", "tir").replace("(s_tir=True)", "").replace("sblock_alloc", "alloc")
    return code.replace("sblock", "block")


@pytest.mark.slow
@pytest.mark.parametrize("in_helper", [False, True])
def test_the_grader_gives_the_marks_and_a_warning(tmp_path, in_helper):
    old, current = (
        aged(find("bmm_relu").text("solution.py")),
        find("loop_matvec").text("solution.py"),
    )
    (tmp_path / "mine.py").write_text(old)
    (tmp_path / "a.ipynb").write_bytes(
        notebook("from mine import *" if in_helper else old, current)
    )
    fresh, outdated = graded(tmp_path / "a.ipynb", "--exercises", "bmm_relu,loop_matvec")[
        "exercises"
    ]
    assert (outdated["score"], outdated["status"], fresh["status"]) == (8, "passed", "passed")
    assert [finding["kind"] for finding in outdated["findings"]] == ["outdated-spelling"]
    assert "T.block is now T.sblock" in outdated["findings"][0]["message"]
    assert in_helper or not fresh["findings"]


# As written, TVM takes Y for an output and keeps it whole. Renamed, it shrinks Y wrongly.
MISCOMPILES = """
    sch = tvm.s_tir.Schedule(main)
    _, _, j, _ = sch.get_loops("Y")
    sch.vectorize(j)
    sch.reverse_compute_at("C", j)
    return sch
"""


@pytest.mark.slow
@pytest.mark.parametrize("age", [str, aged])
def test_a_rename_that_would_miscompile_costs_nothing(tmp_path, age):
    renamed = "import tvm\n" + find("bmm_relu").text("solution.py").replace(
        "\n    return main", MISCOMPILES
    )
    scores = []
    for code in (renamed, age(renamed.replace("sblock_alloc", "alloc"))):
        (tmp_path / "a.py").write_text(code)
        scores.append(graded(tmp_path / "a.py", "--exercises", "bmm_relu")["score"])
    assert scores[0] < scores[1] == 8


@pytest.mark.parametrize("decoy", ["metadata", "outputs"])
def test_only_a_cells_own_source_is_rewritten(tmp_path, decoy):
    code = "import tvm\nx = tvm.nd.array(1)\n"
    other = {"source": code, "input": [code]}
    path = tmp_path / "old.ipynb"
    path.write_text(json.dumps({"cells": [{"cell_type": "code", decoy: other, "source": code}]}))
    documents.Document(path).write()
    (cell,) = json.loads(path.read_text())["cells"]
    assert cell[decoy] == other and "tvm.nd" not in cell["source"]


def test_a_name_that_is_too_long_to_walk_is_reported():
    code = "thing" + ".part" * 1500 + "()\n"
    (result,) = upgrade([code])
    assert (result.code, len(result.leftovers)) == (code, 1)

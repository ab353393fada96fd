"""The method in docs/architecture.md, added to a copy of cm exactly as that page says."""

import re
import shutil
import sys
from pathlib import Path

from tests import support
from tests.support import ROOT, TINY, words


def test_one_file_and_one_row_make_a_method():
    page = (ROOT / "docs/architecture.md").read_text()
    blocks = dict(re.findall(r"```python\n# (cm/\S+)\n(.*?)```", page, re.DOTALL))
    shutil.copytree(ROOT / "cm", "cm", ignore=shutil.ignore_patterns("__pycache__"))
    table = Path("cm/methods/table.py")
    table.write_text(table.read_text().replace("METHODS = {\n", blocks.pop(str(table))))
    ((name, source),) = blocks.items()
    Path(name).write_text(source)
    line = words(**TINY, training_mode="minsnr", snr_cap=3, ect_end_ratio=4)
    out = support.launch([sys.executable, "-m", "cm", "train", *line]).ok().out
    assert "step 6/6 (minsnr)" in out
    assert re.findall(r"--(\w+) has no effect", out) == ["ect_end_ratio"]

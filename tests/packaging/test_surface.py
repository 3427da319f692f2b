"""Whatever any release offered is still there."""

import shutil

from tests.packaging import surface
from tests.support import ROOT

RENAMED = {
    "max_sessions": "settings: max_sessions",
    "--limit": "flags: calls list --limit",
    "/readyz": "routes: /readyz",
    "store_up": "metrics: gauge mcp_task_proxy_store_up{}",
    "store is back": "log events: store is back",
    "remedy": "log fields: remedy",
    '"repeat"': "fields of _meta: repeat",
    "cancel_ordered": "fields of calls --json: list: cancelOrdered",
    "max_buffered_mib": "settings: max_buffered_mib",  # Only the second release had this one.
}


def test_no_released_name_is_gone():
    assert surface.gone(surface.read(ROOT)) == []


def test_a_renamed_name_of_each_kind_is_noticed(tmp_path):
    for folder in ("proxy", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in tmp_path.rglob("*.py"):
        source = file.read_text().replace("options.limit", "options.limix")
        for name in RENAMED:
            word = name.strip('"')
            source = source.replace(name, name.replace(word, word[:-1] + "x"))
        file.write_text(source)
    assert set(RENAMED.values()) <= set(surface.gone(surface.read(tmp_path)))

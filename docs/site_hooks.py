"""Lays the MkDocs site out as the repository is, so that one link works in both."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme's files, the pages, and each file of the repository that a page links to."""
    pages = {ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")}
    linked = {
        Path(os.path.normpath(page.parent / target))
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    }
    ours = [
        File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, False)
        for path in sorted(pages | linked)
        if path.is_file() and path.is_relative_to(ROOT)
    ]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *ours])

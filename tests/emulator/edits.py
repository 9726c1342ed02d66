"""Copies csrc with every way to weaken the protocols' ordering edited in.

Each edit is guarded by its number, so that one build serves them all. Number 0 is the source as it stands.
"""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).parents[2] / "csrc"

LINK = r"(?:(?:\w+\.)?link_?|peer_link\([\w.]+\))"
ADDRESS = r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
NOTHING = "void()"
# Each kind of ordering, and what an edit puts in its place.
BETWEEN_RANKS = {
    rf"{LINK}\.release\(\)|ptx::fence_\w*system\(\)": {
        "deleted": NOTHING,
        "for one GPU": "ptx::fence_between_blocks()",
    },
    rf"(?:{LINK}\.acquire|ptx::load_acquire){ADDRESS}": {
        "relaxed": r"ptx::load_relaxed(\1)",
        "for one GPU": r"ptx::acquire_between_blocks(\1)",
    },
}
WITHIN_A_GPU = {
    r"ptx::fence_between_blocks\(\)": {"deleted": NOTHING},
    rf"ptx::acquire_between_blocks{ADDRESS}": {"relaxed": r"ptx::load_relaxed(\1)"},
    r"__syncthreads\(\)": {"deleted": NOTHING, "for one warp": "__syncwarp()"},
    r"__syncwarp\(\)": {"deleted": NOTHING},
}
OVER_A_NETWORK = {
    r"__syncthreads_or\(waiting\)": {"only a vote": "gpu::any_in_block(waiting, false)"},
    rf"wait_until_opened<k\w+>{ADDRESS}": {"not awaited": "__syncthreads()"},
    r"RoutingWarps::sync\(\)": {"deleted": NOTHING},
    r"__threadfence\(\)": {"deleted": NOTHING},
    rf"ptx::count_arrival{ADDRESS}": {"relaxed": r"atomicAdd(\1, 1)"},
    r"nvshmem_uint64_test\(as_word\(word\), NVSHMEM_CMP_EQ, value\)": {
        "a plain load": "ptx::load_relaxed(word) == value"
    },
    r"Link\(window_\)\.equals\(.*, epoch\)": {"not tested": "true"},
    rf"(?:link|Link\(window_\))\.has_reached{ADDRESS}": {"not awaited": "true"},
    rf"protocol_\.link\.block_put{ADDRESS}": {"not blocking": r"protocol_.link.block_start_put(\1)"},
}
FLAG_CHECKS = {
    r"flag_in\(cell\(i\)\) == flag": {
        "unchecked": "true",
        "second pair unchecked": "i > 1 || flag_in(cell(i)) == flag",
    }
}


class Edit(NamedTuple):
    number: int
    name: str


class EditedSources:
    def __init__(self, files, weaker):
        self.edits, self._texts, self._weaker = [], {}, weaker
        self._any_ordering = re.compile("|".join(f"(?:{pattern})" for pattern in weaker))
        for file in files:
            lines = enumerate(_code_of(file).splitlines(), 1)
            self._texts[file] = "\n".join(self._edit(line, f"{file}:{number}") for number, line in lines)

    def copy_to(self, folder):
        shutil.copytree(CSRC, folder)
        for file, text in self._texts.items():
            (folder / file).write_text(text)
        return folder

    def find_in_the_rest(self, pattern):
        """Its matches in the code that no edit covers."""
        return [
            found
            for file in self._texts
            for found in re.findall(pattern, self._any_ordering.sub("", _code_of(file)))
        ]

    def _edit(self, line, place):
        return self._any_ordering.sub(lambda found: self._guarded(found[0], place), line)

    def _guarded(self, ordering, place):
        pattern = next(pattern for pattern in self._weaker if re.fullmatch(pattern, ordering))
        choices = ""
        for how, replacement in self._weaker[pattern].items():
            self.edits.append(Edit(len(self.edits) + 1, f"{place} {how}"))
            choices += f"gpu::edit == {len(self.edits)} ? {re.sub(pattern, replacement, ordering)} : "
        return f"({choices}{ordering})"


def _code_of(file):
    return re.sub(r"//.*", "", (CSRC / file).read_text())

"""Finding out whether NDEBUG has taken asserts out of a file's device code."""

import re
import shlex
import subprocess
from pathlib import Path

from hostcall.facts.stacks import is_library
from hostcall.instrument import places, ptx
from hostcall.nvcc.steps import Plan, Step, included_in

_ASSERT = re.compile(rb"(?<![\w.])assert\b(?!\.h)")
_DEFINES = re.compile(rb"#\s*define\s+NDEBUG\b")


def count_with_asserts(plan: Plan, preprocess: Step, compile: Step) -> int | None:
    """The user's asserts in the PTX that those steps would give without NDEBUG. None if it has no
    bearing. It takes a second compilation, and leaves the preprocessed file as it was."""
    preprocessed = Path(preprocess.value("-o"))
    own = [Path(name) for name in included_in(preprocessed) if not is_library(name)]
    texts = [path.read_bytes() for path in own if path.is_file()]
    is_defined = any(re.search(r"\bNDEBUG\b|-DNDEBUG", word) for word in preprocess.words)
    if not (is_defined or any(map(_DEFINES.search, texts))) or not any(map(_ASSERT.search, texts)):
        return None

    (folder := Path(plan.environment["TMPDIR"], "asserts")).mkdir(exist_ok=True)
    (folder / "assert.h").write_text("#undef NDEBUG\n#include_next <assert.h>\n")
    kept = preprocessed.read_bytes()
    lenient = compile.text.replace(" --promote_warnings", "")
    commands = f"{preprocess.text} -w -UNDEBUG -I{shlex.quote(str(folder))} && {lenient}"
    done = subprocess.run(commands, shell=True, env=plan.environment, capture_output=True)
    preprocessed.write_bytes(kept)
    # Asserts that do not even compile are certainly not in it.
    return 1 << 30 if done.returncode else count(Path(compile.value("-o")).read_text("latin-1"))


def count(text: str) -> int:
    module = ptx.Module(text)
    calls = (call for f in module.functions.values() for call in f.calls)
    found = (
        places.innermost(module.chain(call)) for call in calls if call.callee == "__assertfail"
    )
    return sum(not place or not is_library(place.file) for place in found)

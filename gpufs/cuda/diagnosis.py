"""Saying in a few lines why Numba refused a kernel, where, and what to do. Its own message may run to pages."""

import inspect
import linecache
import os
import re
import traceback

from gpufs.cuda import calls
from gpufs.cuda.arguments import RUN_TIME_STRING

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMBAS_FILE = re.compile(r"\bnumba/(core|cpython|cuda|np)/")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PREAMBLE = re.compile(r"Failed in \w+ mode pipeline .*|- Resolution failure for .*|<numba\S+ object at \w+>, ")
_NO_OVERLOAD = re.compile(r"No implementation of function .*\s+>>> (.*)")

# By a pattern of Numba's reason. The first that matches is given.
_REMEDIES = {
    r"unicode_type|Literal\[str\]|\bstr\(": RUN_TIME_STRING + "; print takes several values in place of an f-string",
    r"NRT required|_allocate\(|\b([Ll]ist|[Ss]et|DictType)[(\[]|<class '(dict|list|set)'>": (
        "a kernel cannot allocate, so it has no lists, dicts, sets or arithmetic on whole arrays; use a tuple, a "
        "global NumPy array or cuda.local.array, and loop over the elements"
    ),
    r"Untyped global name .* <class 'function'>": "decorate that function with @cuda.jit(device=True)",
    r"Untyped global name '(threadIdx|blockIdx|blockDim|gridDim)'": "name it through its module, as in cuda.threadIdx",
    r"insert_unresolved_ref": "a function can call itself only with the types that it got; cast, as in np.int64(3)",
    r"Record\(.* is not aligned": "make the record's dtype with align=True",
    r"setitem\((unaligned )?readonly": "a global array is read-only, as some arguments are; pass a writable one",
    r"__nv_bfloat16": "keep bfloat16 in an array of uint16, and widen each by np.uint32(x << 16).view(np.float32)",
    r"\('double', 'i16'\)": "to make a float16 of its bits, use cuda.fp16.__ushort_as_half",
    r"takes array\(": "the shape of a local or shared array is a constant, such as a literal or a global int",
    r"Cannot unify": "a variable has one type in all branches; use another name, or cast",
    r"No conversion from .* to none": "a kernel returns nothing; store its result in an array",
    r"(len|getitem|setitem)\(int64\b|attribute '\w+' of type int64": (
        "in a kernel, what fs.array returned is only an integer handle; pass its length, and read it with gread_row"
    ),
    r"[gs]etitem\(array\(.*?\), (float|(Uni)?Tuple\([^)]*float)": (
        "an index is an integer; divide with //, and cast a variable that is an int64 in one place and a uint64 in "
        "another, which makes it a float64"
    ),
}


def diagnose(error: Exception) -> str:
    """Return the cause of one of Numba's errors, then the remedy and the user's line, where those are known."""
    message = _COLOUR.sub("", str(error))
    return "\n  ".join([*_cause_and_remedy(message, type(error).__name__), *_place(error, message)])


def _cause_and_remedy(message: str, error_name: str) -> list[str]:
    missing = _NO_OVERLOAD.search(message)
    called = missing[1].partition("(")[0] if missing else ""
    if missing:
        reason = f"no function takes {missing[1]}"
    else:
        reason = _PREAMBLE.sub("", message).strip().partition("\n")[0] or error_name
    # Numba tries a call with its literals and then without, when even a literal string seems made at run time.
    ours = sorted(re.findall(r"gpufs: (.*)", message), key=lambda line: line == RUN_TIME_STRING)
    if called in calls.NAMES:
        parameters = ", ".join(inspect.signature(getattr(calls, called)).parameters)
        return [ours[0] if ours else reason, f"the call is {called}({parameters})"]
    if ours:
        return ours[:1]
    return [reason, *[remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason)][:1]]


def _place(error: Exception, message: str) -> list[str]:
    """Quote the user's line. Where the message names none, Numba's frames hold what was being typed or lowered."""
    places = re.findall(r'File "(.*?)", line (\d+)', message)
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        location = getattr(frame.f_locals.get("self"), "loc", None)
        places.append((getattr(location, "filename", ""), getattr(location, "line", 0)))
    for path, line in places:
        if line and not (os.path.abspath(path).startswith(_PACKAGE_FOLDER) or _NUMBAS_FILE.search(path)):
            return [f"at {path}:{line}: {linecache.getline(path, int(line)).strip()}".removesuffix(": ")]
    return []

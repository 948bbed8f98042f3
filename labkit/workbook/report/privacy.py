"""What a page leaves out: the names of people, machines and samples."""

import getpass
import html
import re
import socket
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from labkit.base.files import read_data
from labkit.base.records.stored import Row
from labkit.base.redaction import hide

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_NAME = r"\w(?:[\w.@-]*\w)?"
_PATH_START = r"(?:(?<![\w.~-])|(?<=-[IL]))"
_HOME = re.compile(rf"(?:/home/|/Users/|\b[A-Z]:\\+Users\\+)({_NAME})|{_PATH_START}/root(?![\w-])")
_IN_PATH = r"[\w.@+~$%/\\-]"
# It has a root, or ends as a folder or a file does. So min/opt/max and ./lab are not paths.
_PATH = re.compile(
    r"(?P<link>https?://\S+)"
    rf"|(?<![\w.)\]/-])(?:(?:-[IL]|~|\.\.|\.(?=/\w+/)|\$\w+)?/|[A-Z]:\\){_IN_PATH}+"
    rf"(?: \w[\w.-]*/{_IN_PATH}*)*"  # A folder's name may hold a space.
    rf"|(?<!{_IN_PATH}){_IN_PATH}+(?:/|\.[a-z]\w*)(?![\w/(])"
)
# Where a word is a user's or a host's name, whatever else it may mean.
_BEFORE_A_USER = (
    r"(?:pytest-of-|torchinductor_|/(?:media|scratch|users)/|~"
    r"|\b(?i:user|user ?name|logname)['\"]? ?[=:] ?['\"]?)"
)
_BEFORE_A_HOST = r"(?:@|://|\bLinux |\b(?i:host|host ?name)['\"]? ?[=:] ?['\"]?)"
_STATED_HOST = re.compile(rf"\b(?i:hostname)['\"]? ?[=:] ?['\"]?({_NAME})")
_START, _END = r"(?<![^\W_])", r"(?![^\W_])"
# Names that systems give out or that are English words, beyond those that labkit itself uses.
_STOCK_NAMES = re.compile(
    r"root|admin|user|guest|ubuntu|debian|fedora|localhost|desktop|laptop|server|workstation"
    r"|tegra|orin|nano|xavier|thor|spark|dgx|ada|grace|hopper|ampere|blackwell|turing|will|mark"
    r"|jetson|nvidia|agx|super|rtx|gtx|(rtx|gtx|g?[abhltv])?\d+|.{0,2}"
)
# An exporter names a node after its modules and its operator, as in /home/proj/Conv_1.
_EXPORTED = (
    r"(?:/[\w.]+)+/(?:[A-Z]\w*_output_\d+|(?:Add|Cast|Clip|Concat|Conv|ConvTranspose|Div|Exp|Gather"
    r"|Gemm|GridSample|MatMul|Mul|Pad|Pow|Relu|Reshape|Resize|Sigmoid|Slice|Softmax|Sqrt|Sub|TopK"
    r"|Transpose|Where|Reduce[A-Z]\w+|[A-Z]\w+(?:Pool|Normalization))(?:_\d+)?)"
)
_MARKUP = re.compile(r'(<style>.*?</style>|<(?:"[^"]*"|[^">])*>)', re.DOTALL)
_PROSE_ATTRIBUTE = re.compile(r"""(\s(?:alt|title|href)=")(?!data:|#)([^"]*)""")
_UNNUMBERED = "a sample"
_FILE_IN_PROSE = re.compile(
    r"\b(?:at|on) ((?:(?! at | on )[^,:;])+?\.(?i:png|jpe?g|bmp|webp|tiff?|np[yz]|pt|pb))\b"
)
# A folder may have a name that is also a word or a figure. That goes only where it is a sample's.
_ORDINARY = re.compile(r"[a-z ]+|[\d.]{,5}|.{,2}")
_AS_A_SAMPLE = r"(?:(?<=worst is )|(?<=sample is )){0}(?!\w)|(?:^|(?<=\bon )|(?<= at )){0}(?=:)"


def anonymise_page(
    page: str, nodes: Collection[str] = (), number_samples: Callable[[str], str] = str
) -> str:
    """Only text and the attributes that hold prose change: never markup, styles or images."""
    pieces = _MARKUP.split(page)
    scrub = scrubber(html.unescape("\n".join(pieces[::2])), nodes)

    def escaped(text: str) -> str:
        plain = html.unescape(text)
        clean = scrub(number_samples(hide(plain)))
        return text if clean == plain else html.escape(clean)

    pieces[::2] = map(cache(escaped), pieces[::2])
    pieces[1::2] = [_PROSE_ATTRIBUTE.sub(lambda m: m[1] + escaped(m[2]), t) for t in pieces[1::2]]
    return "".join(pieces)


def scrubber(
    evidence: str = "", nodes: Collection[str] = (), *, paths_only: bool = False
) -> Callable[[str], str]:
    """A function that hides this machine's names, and those that `evidence` gives away.

    A name that is also an ordinary word, like lab or jetson, goes only where it is used as a name.
    A module may be called home or root. So no home is seen in an exporter's name for a node, or in
    any of `nodes` that does not end as a file's name does.
    """
    stated = {name for name in nodes if _HOME.search(name) and not re.search(r"\.[a-z]\w*$", name)}
    node = re.compile(
        rf"(?<![\w/.~])((?:{_any_of(stated)})(?:_output_\d+)?|{_EXPORTED})(?![\w/-]|\.\w)"
    )
    users = {match[1] for match in _HOME.finditer(node.sub("", evidence)) if match[1]} | {"root"}
    homes = []
    with suppress(KeyError, OSError, RuntimeError):  # A container's user may have no entry.
        homes = [str(home) for home in (Path.home(), Path.home().resolve()) if home.name]
        users.add(getpass.getuser())
    hosts = {socket.gethostname(), *_STATED_HOST.findall(evidence)}
    hosts.update(re.findall(rf"{_START}(?:{_any_of(users)})@({_NAME})", evidence))
    hosts = (hosts | {host.split(".")[0] for host in hosts}) - {"", "localhost"}
    folders = _any_of((users | {Path(home).name for home in homes}) - {"root"})
    # The last part keeps its case, or the user max would take the node /pool/Max along.
    part = re.compile(rf"(?<![^/\\ ])(?:(?i:{folders})(?=[/\\])|(?:{folders})(?=\.*(?: |$)))")
    home_rules: list[_Rule] = [
        (rf"{_PATH_START}(?:{_any_of(set(homes))})(?![\w-]|\.\w)", "~"),
        (rf"(?<=\w)(?<!-[IL])(?:{_HOME.pattern})", "/~"),  # As in /mnt/nfs/home/NAME.
        (_HOME.pattern, "~"),
    ]
    rules: list[_Rule] = [
        (_PATH.pattern, lambda path: path["link"] or part.sub("[user]", path[0])),
        (rf"({_BEFORE_A_USER})(?:{_any_of(users)}){_END}", r"\1[user]"),
    ]
    if not paths_only:
        rules += [
            (rf"({_BEFORE_A_HOST})(?:{_any_of(hosts)}){_END}", r"\1[host]"),
            (rf"{_START}(?:{_any_of(users)})(?=@)", "[user]"),
            (rf"{_START}(?:{_any_of(set(filter(_is_telling, hosts)))}){_END}", "[host]"),
            (rf"{_START}(?:{_any_of(set(filter(_is_telling, users)))}){_END}", "[user]"),
        ]

    def scrub(text: str) -> str:
        parts = node.split(text)
        parts[::2] = [_apply(home_rules, between) for between in parts[::2]]
        return _apply(rules, "".join(parts))

    return scrub


def _apply(rules: list[_Rule], text: str) -> str:
    for pattern, stand_in in rules:
        text = re.sub(pattern, stand_in, text)
    return text


def _any_of(names: set[str]) -> str:
    """Longest first, so that one name is not taken for the start of another."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _is_telling(name: str) -> bool:
    is_stock = all(map(_STOCK_NAMES.fullmatch, name.lower().split("-")))
    return not (is_stock or name.lower() in _vocabulary())


@cache
def _vocabulary() -> frozenset[str]:
    """The words that labkit uses, and so those that a page is likely to use in earnest."""
    package = Path(__file__).parents[2]
    texts = [path.read_text(encoding="utf-8") for path in package.rglob("*.py")]
    texts += [str(read_data(name)) for name in ("published.json", "report.json")]
    return frozenset(re.findall(r"[a-z0-9]+", " ".join(texts).lower()))


def numberer(checks: Sequence[Row], typed: Iterable[str]) -> Callable[[str], str]:
    """A function that numbers these checks' samples in a text. What the user `typed` stays."""
    stand_ins: dict[str, str] = {}
    for check in checks:
        for name, stand_in in _stand_ins(check).items():
            if stand_ins.setdefault(name, stand_in) != stand_in:  # The checks' data sets differ.
                stand_ins[name] = _UNNUMBERED
    if not stand_ins:
        return str
    stand_ins |= {text: text for text in typed if not _ORDINARY.fullmatch(text)}
    pattern = re.compile("|".join(map(_pattern, sorted(stand_ins, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda match: stand_ins[match[0]], text)


def _stand_ins(check: Row) -> dict[str, str]:
    if numbers := check.get("sample_numbers"):
        return {name: f"sample {number}" for name, number in numbers.items() if name}
    # Earlier releases did not record the places.
    names = {str(row.get("worst_sample") or "") for row in check.get("metrics", ())}
    for text in (*(found["message"] for found in check["findings"]), *check.get("notes", ())):
        names.update(_FILE_IN_PROSE.findall(text))
    return {name: _UNNUMBERED for name in names if name and name != "every sample"}


def _pattern(name: str) -> str:
    if _ORDINARY.fullmatch(name):
        return _AS_A_SAMPLE.format(re.escape(name))
    return rf"(?<!\w){re.escape(name)}(?!\w)"

"""Converts any name to math-mode LaTeX that compiles and cannot inject commands.

A name is interpreted as LaTeX only if it is well formed and uses only the commands allowed here.
The output is ASCII and stays in math mode, so pdflatex and MathJax both accept it.
"""

import re
import unicodedata
from functools import lru_cache

GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωϵϑϖϱςϕΓΔΘΛΞΠΣΥΦΨΩℓℏ∞∂∇",
        """alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma
        tau upsilon varphi chi psi omega epsilon vartheta varpi varrho varsigma phi Gamma Delta
        Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega ell hbar infty partial nabla""".split(),  # noqa: SIM905
        strict=True,
    )
)
_LETTER_COMMANDS = {name: f"\\{name}" for name in GREEK.values()}
_LETTER_COMMANDS |= {"lamda": r"\lambda", "Lamda": r"\Lambda"}  # SymPy avoids the Python keyword.
ACCENTS = {
    "\u0300": "grave", "\u0301": "acute", "\u0302": "hat", "\u0303": "tilde", "\u0304": "bar",
    "\u0306": "breve", "\u0307": "dot", "\u0308": "ddot", "\u030a": "mathring", "\u030c": "check",
    "\u20d7": "vec",
}  # fmt: skip
_FONTS = {"mathbf", "mathrm", "mathit", "mathsf", "mathtt", "mathcal", "mathbb", "mathfrak"}
_UNARY_COMMANDS = {*ACCENTS.values(), *_FONTS, "boldsymbol", "overline", "widehat", "widetilde"}
_SYMBOL_COMMANDS = {
    "prime",
    "star",
    "ast",
    "dagger",
    "top",
    "perp",
    "parallel",
    "circ",
    "pm",
    "max",
    "min",
}
_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{} "},
    **{char: f"{{{char}}}" for char in "+-*/=<>:;,!?|[]"},
    "\\": r"{\backslash}",
    "^": r"{\wedge}",
    "~": r"{\sim}",
    "'": r"{}'{}",
    '"': r"{}''{}",
    "∘": r"{\circ}",
    "°": r"{}^{\circ}{}",
    "µ": r"{\mu}",
}
_SUBSCRIPT_TO_ASCII = str.maketrans("₀₁₂₃₄₅₆₇₈₉ᵢⱼₖₙₜₓ", "0123456789ijkntx")
_TOKEN = re.compile(r"\\(?:text|operatorname)\{[A-Za-z0-9 ,.]*\}|\\[A-Za-z]+|.", re.DOTALL)
_PLAIN_NAME = re.compile(r"([^\W\d_]+)(\d*)((?:(?:_|__|\^)[^\W_]+)*)('*)")
_MAX_DEPTH = 8


@lru_cache(maxsize=4096)
def format_name(name: str) -> str:
    """Return the LaTeX for `name`: theta1, θ₁ and \\theta_1 all give θ with a subscript."""
    name = re.sub("[₀-₉ᵢⱼₖₙₜₓ]+", lambda run: "_" + run[0].translate(_SUBSCRIPT_TO_ASCII), name)
    if match := _PLAIN_NAME.fullmatch(name):
        stem, number, scripts, primes = match.groups()
        subscripts = [_format_word(number)] if number else []
        superscripts = [r"\prime " * len(primes)] if primes else []
        for marker, script in re.findall(r"(__|_|\^)([^_^]+)", scripts):
            (subscripts if marker == "_" else superscripts).append(_format_word(script))
        tex = _format_word(stem) + (f"_{{{','.join(subscripts)}}}" if subscripts else "")
        return tex + (f"^{{{' '.join(superscripts).strip()}}}" if superscripts else "")
    return _sanitize_latex(name) or escape_literal(name)


def escape_literal(name: str) -> str:
    """Return math-mode LaTeX that shows `name` verbatim."""
    letters = re.findall(f".[{''.join(ACCENTS)}]*", unicodedata.normalize("NFD", name), re.DOTALL)
    return rf"\mathrm{{{''.join(map(_format_character, letters)) or '[]'}}}"


def escape_text(text: str) -> str:
    """Return `text` for LaTeX's text mode, breakable between words and inside very long ones."""
    words = re.findall(r"\S{1,30}", text)
    return " ".join(
        word if re.fullmatch(r"[A-Za-z0-9.,;:()/=+'-]+", word) else f"${escape_literal(word)}$"
        for word in words
    )


def _format_word(word: str) -> str:
    if word in _LETTER_COMMANDS or word in GREEK:
        return _LETTER_COMMANDS[GREEK.get(word, word)]
    if word.isascii() and (len(word) == 1 or word.isdigit()):
        return word
    # Accent suffixes apply only to one letter, or "radar" and "crossbar" would be truncated.
    if accented := re.fullmatch("(.+?)(ddot|dot|hat|bar|tilde|vec)", word):
        stem, accent = accented.groups()
        if len(stem) == 1 or stem in _LETTER_COMMANDS:
            return rf"\{accent}{{{_format_word(stem)}}}"
    letter, *marks = list(unicodedata.normalize("NFD", word))
    if marks and all(mark in ACCENTS for mark in marks):
        return _format_character(letter + "".join(marks))
    return escape_literal(word)


def _format_character(text: str) -> str:
    """Return the LaTeX for `text`, which is one character and its combining accents."""
    char, marks = text[0], text[1:]
    if char in _ESCAPES:
        tex = _ESCAPES[char]
    elif char in GREEK:
        tex = f"{{\\{GREEK[char]}}}"
    elif char.isascii() and char.isprintable():
        tex = char
    else:
        tex = rf"\langle{{{ord(char):04X}}}\rangle{{}}"
    for mark in marks[:_MAX_DEPTH]:
        tex = rf"\{ACCENTS[mark]}{{{tex}}}"
    return tex


def _sanitize_latex(name: str) -> str | None:
    """Return `name` with every argument in braces if it is allowed LaTeX, otherwise None."""
    if not re.search(r"\\|[_^][{*+-]", name):
        return None
    tokens = _TOKEN.findall(name)[::-1]
    try:
        tex = _parse_sequence(tokens, 0)
    except IndexError, KeyError:
        return None
    return None if tokens else tex


def _parse_sequence(tokens: list[str], depth: int) -> str:
    """Consume the stack `tokens` up to a closing brace. Raise LookupError on invalid input."""
    tex, seen_markers = "", ""
    while tokens and tokens[-1] != "}":
        if tokens[-1] == " ":
            tokens.pop()
        elif tokens[-1] in ("_", "^", "'"):
            marker = tokens.pop()
            if not tex or marker.replace("'", "^") in seen_markers:
                raise KeyError(marker)
            seen_markers += marker.replace("'", "^")
            script = r"\prime" if marker == "'" else _parse_argument(tokens, depth)
            tex += f"{seen_markers[-1]}{{{script}}}"
        else:
            atom = _parse_atom(tokens, depth)
            tex += f" {atom}" if re.search(r"\\[A-Za-z]+$", tex) else atom
            seen_markers = ""
    return tex


def _parse_argument(tokens: list[str], depth: int) -> str:
    while tokens[-1] == " ":
        tokens.pop()
    atom = _parse_atom(tokens, depth + 1)
    return atom[1:-1] if atom.startswith("{") else atom


def _parse_atom(tokens: list[str], depth: int) -> str:
    token = tokens.pop()
    if depth > _MAX_DEPTH:
        raise KeyError(token)
    if token == "{":
        inner = _parse_sequence(tokens, depth + 1)
        tokens.pop()
        if not inner:
            raise KeyError(token)
        return f"{{{inner}}}"
    if token.startswith("\\"):
        if token[1:] in _UNARY_COMMANDS:
            return f"{token}{{{_parse_argument(tokens, depth)}}}"
        return (
            token
            if token.endswith("}") or token[1:] in _SYMBOL_COMMANDS
            else _LETTER_COMMANDS[token[1:]]
        )
    if token.isascii() and (token.isalnum() or token in "(),.+-*/|"):
        return token
    return _LETTER_COMMANDS[GREEK[token]]

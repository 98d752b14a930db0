"""The API keys and access tokens that can be told by their form alone.

Each pattern starts with a plain letter, which keeps the search fast, and its one group is the key's random part.
"""

import re

END = r"(?![\w+/-])"  # Base64 would go on.
HUB = r"hf_(?:oauth_)?([A-Za-z0-9]{30,})"


def _word(prefix: str) -> str:
    """A short prefix counts only at the start of a word, or after an escape such as `\\n` or `%20`."""
    return rf"{prefix}(?:(?<!\w{prefix})|(?<=\\[nrt]{prefix})|(?<=%[0-9A-F]{{2}}{prefix}))"


FORMATS = [
    ("Hugging Face", HUB),
    ("Hugging Face", r"api_org_([A-Za-z0-9]{30,})"),
    ("GitHub", r"gh[pousr]_([A-Za-z0-9]{30,})"),
    ("GitHub", r"github_pat_(\w{60,})"),
    ("GitLab", r"glpat-([\w-]{20,})"),
    ("OpenAI", r"sk-(?:proj|svcacct|admin|None)-([\w-]{32,})"),
    ("OpenAI", r"sk-([A-Za-z0-9]{20}T3BlbkFJ[A-Za-z0-9]{20})"),
    ("OpenAI or a like API", rf"{_word('sk-')}([A-Za-z0-9]{{32,}}){END}"),
    ("Anthropic", r"sk-ant-[a-z]{3,8}\d\d-([\w-]{32,})"),
    ("OpenRouter", r"sk-or-v1-([0-9a-f]{64})"),
    ("Groq", rf"{_word('gsk_')}([A-Za-z0-9]{{48,}}){END}"),
    ("xAI", rf"{_word('xai-')}([A-Za-z0-9]{{80}}){END}"),
    ("Perplexity", r"pplx-([A-Za-z0-9]{48})"),
    ("Replicate", rf"{_word('r8_')}([A-Za-z0-9]{{37}}){END}"),
    ("NVIDIA", r"nvapi-([\w-]{60,})"),
    ("LangSmith", r"lsv2_(?:pt|sk)_([0-9a-f]{32}_[0-9a-f]{10})"),
    # A presigned address shows the key's id by design.
    ("AWS", rf"{_word('A[KS]IA')}(?<!Credential=....)(?<!AWSAccessKeyId=....)([A-Z0-9]{{16}}){END}"),
    ("AWS", rf"s(?i:ecret_?access_?key)[\"' \t:=\]]{{1,8}}([A-Za-z0-9+/]{{40}}){END}"),
    ("AWS", rf"S(?i:ecret_?access_?key)[\"' \t:=\]]{{1,8}}([A-Za-z0-9+/]{{40}}){END}"),
    ("Azure", r"AccountKey=([A-Za-z0-9+/]{86})=="),
    ("Google", rf"{_word('AIza')}([\w-]{{35}}){END}"),
    ("Google", r"GOCSPX-([\w-]{28})"),
    ("Slack", r"xox[abeprs]-\d{1,20}-([A-Za-z0-9-]{20,})"),
    ("Slack", r"xapp-\d-([A-Za-z0-9-]{40,})"),
    ("Slack", r"hooks\.slack\.com/services/T\w{1,20}/B\w{1,20}/([A-Za-z0-9]{24})"),
    ("Stripe", rf"{_word('sk_')}(?:live|test)_([A-Za-z0-9]{{24,}})"),
    ("Stripe", rf"{_word('rk_')}(?:live|test)_([A-Za-z0-9]{{24,}})"),
    ("SendGrid", rf"{_word('SG')}\.([\w-]{{22}}\.[\w-]{{43}}){END}"),
    ("PyPI", r"pypi-AgE([\w-]{70,})"),
    ("npm", rf"{_word('npm_')}([A-Za-z0-9]{{36}}){END}"),
]
TOKEN = re.compile("|".join(pattern for _, pattern in FORMATS), re.ASCII)
_PLACEHOLDER = re.compile(r"^[xX0_-]+$|EXAMPLE|(?i:your[_-])")
_IN_BASE64 = re.compile(r"(?:[\w-]{40}|sha256=[\w-]*)\Z", re.ASCII)  # The second is a line of a wheel's RECORD.


def issuer(match: re.Match[str]) -> str | None:
    """Whose key a match of `TOKEN` is. None for a placeholder, or a stretch of URL-safe base64."""
    assert match.lastindex
    before = match.string[max(0, match.start() - 40) : match.start()]
    if _IN_BASE64.search(before) or _PLACEHOLDER.search(match[match.lastindex]):
        return None
    return FORMATS[match.lastindex - 1][0]

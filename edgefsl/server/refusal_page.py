"""The page that a browser gets in place of the console. It is self-contained, since every file needs the token."""

import base64
import hashlib
import html

_STYLE = """
:root { color-scheme: light dark; }
body { margin: 0; background: light-dark(#f3f4f6, #0e1116); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 400px; margin: 16vh auto 0; padding: 0 20px; }
h1 { margin: 0 0 8px; font-size: 22px; }
p { color: light-dark(#545d6a, #98a2b1); }
form { display: flex; gap: 8px; }
input, button { box-sizing: border-box; height: 44px; padding: 0 14px; border-radius: 9px; font: inherit; }
input { flex: 1; min-width: 0; border: 1px solid GrayText; font-size: 16px; }
button { border: 0; background: #0b7d55; color: #fff; font-weight: 600; }
"""
STYLE_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"  # for a CSP

_TOKEN_FORM = """<h1>This console needs its token</h1>
<p>The token is missing, or has been revoked. Open the link that <code>edgefsl serve</code> printed on the device,
or enter the text after its <code>token=</code>.</p>
<form><input name="token" type="password" placeholder="Token" aria-label="Token" required>
<button>Open</button></form>"""


def render_refusal_page(status_code: int, detail: str) -> str:
    reason = f"<h1>This console cannot be opened here</h1><p>{html.escape(detail[0].upper() + detail[1:])}</p>"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>edgefsl</title><style>{_STYLE}</style></head>
<body><main>{_TOKEN_FORM if status_code == 401 else reason}</main></body></html>
"""

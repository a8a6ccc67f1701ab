"""The web page: three fixed files. They hold no data, so they need no token; the script asks `/v1` for it."""

from importlib import resources

CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",  # the token never goes into a URL, even if the script has not loaded
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, no string can become markup
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",  # a page that opens this one keeps no handle on it
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Every other answer holds a workload's text or files, which no browser may take for a page.
INERT = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
}
STATIC = resources.files("fumehood.apps.service") / "static"
# path: (content, media type)
FILES = {
    "/": ((STATIC / "index.html").read_bytes(), "text/html"),
    "/page.js": ((STATIC / "page.js").read_bytes(), "text/javascript"),
    "/page.css": ((STATIC / "page.css").read_bytes(), "text/css"),
}

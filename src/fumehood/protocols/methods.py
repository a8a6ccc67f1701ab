"""The HTTP methods that rules can name. Every start loads this, so it imports nothing."""

KNOWN_METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY", "PURGE", "SEARCH"),
    *("REPORT", "PROPFIND", "PROPPATCH", "MKCOL", "MKCALENDAR", "COPY", "MOVE", "LOCK", "UNLOCK", "LINK"),
    *("UNLINK", "MERGE", "ACL"),
)

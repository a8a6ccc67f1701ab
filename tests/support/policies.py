"""Policies that reach a test's own servers."""


def document(ca_file, service=None, *, allow=(), rules=None, settings=None, network=None, **sections):
    servers = [server for server in (service, *allow) if hasattr(server, "authority")]
    resolve = {s.host: s.address for s in servers if s.host not in (s.address, "localhost")}
    found = {
        "network": {
            "mode": "proxy",
            "allow": [getattr(entry, "authority", entry) for entry in allow],
            "ca_file": str(ca_file),
            **(network or {}),
            "resolve": {**resolve, **(network or {}).get("resolve", {})},
        },
        "rules": rules or [],
        **sections,
    }
    if service:
        api = {
            "protocol": "http",
            "url": service.url,
            "secret": {"env": "TEST_SECRET"},
            "headers": {"Authorization": "Bearer {secret}"},
            "expose": "API_TOKEN",
            **(settings or {}),
        }
        api = {key: value for key, value in api.items() if value is not None}
        found["services"] = {"api": api, **sections.get("services", {})}
        if rules is None:
            found["rules"] = [{"name": "all", "effect": "allow", "action": "http:*"}]
    return found

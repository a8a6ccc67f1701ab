"""Statements of pg_dump's that need no rule, although others of their form do."""

import re

# Its way to change this setting only on servers that have it.
_RESTRICT_KINDS = (
    rb"SELECT set_config\(name, '[a-z, -]*', false\) FROM pg_settings "
    rb"WHERE name = 'restrict_nonsystem_relation_kind'"
)
# For an archive, or with --create. The catalogue also has other databases' settings, which can be secret.
_DATABASE_SETTINGS = (
    rb"SELECT (?:unnest\(setconfig\) FROM pg_db_role_setting WHERE setrole = 0"
    rb"|rolname, unnest\(setconfig\) FROM pg_db_role_setting s, pg_roles r WHERE setrole = r\.oid)"
    rb" AND setdatabase = '[0-9]+'::oid"
)
_THIS_DATABASE = (
    b" AND setdatabase = (SELECT oid FROM pg_catalog.pg_database"
    b" WHERE datname = pg_catalog.current_database())"
)
_UNCONFINED = re.compile(_DATABASE_SETTINGS)
NO_RULE = re.compile(_RESTRICT_KINDS + b"|" + _DATABASE_SETTINGS + re.escape(_THIS_DATABASE))


def confine(sql: bytes) -> bytes:
    """The text to judge and send. pg_dump asks only about the database that it is connected to."""
    return sql + _THIS_DATABASE if _UNCONFINED.fullmatch(sql) else sql

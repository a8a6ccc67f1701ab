"""Where a name may lead, and which of PostgreSQL's own tables anyone may read."""

from collections.abc import Collection

from fumehood.protocols.postgres.functions import is_ordinary_builtin, words

CATALOG = "pg_catalog"

# They describe the schema or this session. A catalogue that is not listed needs a rule.
OPEN = frozenset(
    f"pg_{name}"
    for name in words(
        "aggregate am amop amproc attrdef attribute auth_members available_extension_versions",
        "available_extensions cast class collation constraint conversion cursors database default_acl",
        "depend description enum event_trigger extension foreign_data_wrapper foreign_server foreign_table",
        "group index indexes inherits init_privs language largeobject_metadata matviews namespace opclass",
        "operator opfamily parameter_acl partitioned_table policies policy prepared_statements proc",
        "publication",
        "publication_namespace publication_rel publication_tables range rewrite roles rules seclabel",
        "seclabels sequence settings shdepend shdescription shseclabel stat_all_indexes stat_all_tables",
        "stat_user_indexes stat_user_tables statistic_ext tables tablespace timezone_abbrevs timezone_names",
        "transform trigger ts_config ts_config_map ts_dict ts_parser ts_template type user views",
    )
)
GUARDED = frozenset(
    f"pg_{name}"
    for name in words(
        "authid config db_role_setting file_settings hba_file_rules largeobject locks prepared_xacts",
        "replication_slots sequences shadow stat_activity stat_replication stat_wal_receiver statistic",
        "statistic_ext_data stats stats_ext subscription user_mapping user_mappings",
    )
)
_OPEN_STANDARD = words(
    "attributes character_sets check_constraints collations column_privileges columns",
    "constraint_column_usage constraint_table_usage domain_constraints domains element_types enabled_roles",
    "key_column_usage parameters referential_constraints role_column_grants role_table_grants routines",
    "schemata sequences table_constraints table_privileges tables triggers view_column_usage",
    "view_table_usage views",
)
# pg_dump counts subscriptions with these. The table also holds connection strings.
_SUBSCRIPTION_COUNT = words("subdbid oid datname")

_ESCAPES = {code: f"%{code:02X}" for code in (*range(32), 127, *b"%./*")}


def resource(schema: str, name: str) -> str:
    """`schema.name`, with whatever could be taken for a separator or a wildcard escaped."""
    return f"{schema.translate(_ESCAPES)}.{name.translate(_ESCAPES)}"


def changes_no_data(where: str) -> bool:
    """Whether a `call` or `admin` on this resource, or on all that this pattern matches, can be read-only."""
    schema, _, name = where.partition(".")
    return schema == CATALOG and (name == "listen" or name.startswith("set_") or is_ordinary_builtin(name))


def builtin_schemas(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Where an unqualified name that pg_catalog has may be found: there, unless the path puts it later."""
    earlier = search_path[: search_path.index(CATALOG)] if CATALOG in search_path else ()
    return (*earlier, CATALOG)


def schemas_of(name: str, search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Every schema in which the server might find an unqualified table or type."""
    if name in OPEN or name in GUARDED:
        return builtin_schemas(search_path)
    own = tuple(schema for schema in search_path if schema not in (CATALOG, "pg_temp"))
    # An unknown pg_ name may be the user's table, or a catalogue of another version.
    return (CATALOG, *own) if name.startswith("pg_") or not own else own


def is_open(schema: str, name: str, columns: Collection[str]) -> bool:
    if schema == CATALOG:
        return name in OPEN or (name == "pg_subscription" and _SUBSCRIPTION_COUNT.issuperset(columns))
    return schema == "information_schema" and name in _OPEN_STANDARD

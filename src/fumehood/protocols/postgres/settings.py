"""Which settings a session may change."""

from fumehood.protocols.postgres.functions import words

HARMLESS = words(
    "application_name bytea_output check_function_bodies client_min_messages cursor_tuple_fraction",
    "datestyle default_table_access_method default_tablespace default_text_search_config",
    "default_transaction_deferrable default_transaction_isolation extra_float_digits",
    "idle_in_transaction_session_timeout idle_session_timeout intervalstyle jit lc_monetary lc_numeric",
    "lc_time lock_timeout plan_cache_mode random_page_cost restrict_nonsystem_relation_kind row_security",
    "statement_timeout synchronize_seqscans timezone transaction_deferrable transaction_isolation",
    "transaction_timeout work_mem xmlbinary xmloption enable_bitmapscan enable_hashagg enable_hashjoin",
    "enable_indexonlyscan enable_indexscan enable_mergejoin enable_nestloop enable_seqscan enable_sort",
)
READ_ONLY = words("transaction_read_only default_transaction_read_only")
PINNED = READ_ONLY | words(
    "client_encoding standard_conforming_strings backslash_quote search_path role session_authorization"
)
_ON = words("on true yes 1")


def keeps_pin(name: str, values: list[str] | None, search_path: tuple[str, ...]) -> bool:
    """Whether statements still mean what they are judged to mean once this pinned setting has `values`.

    None is RESET, which goes back to the value given at login.
    """
    if values is None:
        return name != "transaction_read_only"  # before version 16, resetting it turns it off
    if name == "search_path":
        return values == [""] or tuple(values) == search_path  # with no path, unqualified names only fail
    value = ",".join(values).lower()
    if name == "client_encoding":
        return value in ("utf8", "utf-8", "unicode")
    return value in _ON and (name in READ_ONLY or name == "standard_conforming_strings")

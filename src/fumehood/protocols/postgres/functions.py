"""Which of PostgreSQL's functions need no rule, and which need an `admin` rule. Names are in pg_catalog."""


def words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


SAFE = words(
    # Aggregates and windows
    "array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp cume_dist",
    "dense_rank every first_value json_agg json_object_agg jsonb_agg jsonb_object_agg lag last_value lead",
    "max min mode nth_value ntile percent_rank percentile_cont percentile_disc range_agg rank regr_count",
    "regr_intercept regr_r2 regr_slope row_number stddev stddev_pop stddev_samp string_agg sum var_pop",
    "var_samp variance xmlagg any_value range_intersect_agg regr_avgx regr_avgy regr_sxx regr_sxy regr_syy",
    # Numbers
    "abs acos asin atan atan2 cbrt ceil ceiling cos cosh cot degrees div exp factorial floor gcd lcm ln log",
    "log10 mod pi pow power radians random round scale sign sin sinh sqrt tan tanh trim_scale trunc",
    "width_bucket acosd acosh asind asinh atan2d atand atanh cosd cotd erf erfc gamma lgamma min_scale",
    "random_normal setseed sind tand",
    # Text and bytes
    "ascii bit_count bit_length btrim char_length character_length chr concat concat_ws convert_from",
    "convert_to decode encode format get_bit get_byte initcap is_normalized left length like_escape lower",
    "lpad ltrim md5 normalize octet_length overlay parse_ident position quote_ident quote_literal",
    "quote_nullable regexp_count regexp_instr regexp_like regexp_match regexp_matches regexp_replace",
    "regexp_split_to_array regexp_split_to_table regexp_substr repeat replace reverse right rpad rtrim",
    "set_bit set_byte sha224 sha256 sha384 sha512 similar_to_escape split_part starts_with string_to_array",
    "string_to_table strpos substr substring to_char to_hex to_number translate upper hashtext",
    "phraseto_tsquery plainto_tsquery setweight to_tsquery to_tsvector ts_headline ts_rank ts_rank_cd",
    "websearch_to_tsquery array_to_tsvector get_current_ts_config numnode querytree ts_debug ts_delete",
    "ts_filter ts_lexize ts_parse ts_token_type tsquery_phrase tsvector_to_array",
    "casefold crc32 crc32c to_ascii to_bin to_oct unicode_assigned unicode_version unistr",
    "xml_is_well_formed xml_is_well_formed_content xml_is_well_formed_document xmlcomment xmlexists xmltext",
    "xpath xpath_exists",
    # Time
    "age clock_timestamp date_bin date_part date_trunc extract isfinite justify_days justify_hours",
    "justify_interval make_date make_interval make_time make_timestamp make_timestamptz now overlaps",
    "pg_sleep statement_timestamp timeofday timezone to_date to_timestamp transaction_timestamp",
    "date_add date_subtract",
    # Arrays, ranges and sets
    "array_append array_cat array_dims array_fill array_length array_lower array_ndims array_position",
    "array_positions array_prepend array_remove array_replace array_to_string array_upper cardinality",
    "daterange generate_series generate_subscripts int4range int8range isempty lower_inc lower_inf numrange",
    "trim_array tsrange tstzrange unnest upper_inc upper_inf bernoulli system",
    "array_reverse array_sample array_shuffle array_sort datemultirange int4multirange int8multirange",
    "multirange nummultirange range_merge tsmultirange tstzmultirange",
    # JSON
    "array_to_json row_to_json to_json to_jsonb jsonb_exists jsonb_insert jsonb_path_exists",
    "jsonb_path_match jsonb_path_query jsonb_path_query_array jsonb_path_query_first jsonb_pretty jsonb_set",
    "jsonb_exists_all jsonb_exists_any jsonb_path_exists_tz jsonb_path_match_tz jsonb_path_query_array_tz",
    "jsonb_path_query_first_tz jsonb_path_query_tz jsonb_populate_record_valid jsonb_set_lax",
    *(
        f"json_{name} jsonb_{name}"
        for name in words(
            "array_elements array_elements_text array_length build_array build_object each each_text",
            "extract_path extract_path_text object object_keys populate_record populate_recordset",
            "strip_nulls to_record to_recordset typeof to_tsvector agg_strict object_agg_strict",
            "object_agg_unique object_agg_unique_strict",
        )
    ),
    # Conversions and other values
    "bool date float4 float8 int2 int4 int8 name oid text enum_first enum_last enum_range family host",
    "masklen network gen_random_uuid num_nonnulls num_nulls point",
    "uuid_extract_timestamp uuid_extract_version uuidv4 uuidv7 hostmask inet_merge inet_same_family netmask",
    "set_masklen bpchar bytea cidr macaddr macaddr8 regclass timestamptz timetz varbit",
    # This session
    "current_database current_schema current_schemas current_setting currval lastval inet_client_addr",
    "inet_client_port inet_server_addr inet_server_port getdatabaseencoding pg_advisory_unlock_all",
    "pg_backend_pid pg_client_encoding pg_current_xact_id pg_export_snapshot pg_is_in_recovery",
    "pg_my_temp_schema pg_postmaster_start_time txid_current version",
    "current_query pg_conf_load_time pg_current_snapshot pg_current_xact_id_if_assigned pg_jit_available",
    "pg_listening_channels pg_snapshot_xip pg_snapshot_xmax pg_snapshot_xmin pg_trigger_depth system_user",
    "pg_visible_in_snapshot txid_current_if_assigned txid_current_snapshot txid_snapshot_xip",
    "txid_snapshot_xmax txid_snapshot_xmin txid_visible_in_snapshot",
    # Descriptions of the schema
    "acldefault aclexplode col_description format_type obj_description oidvectortypes shobj_description",
    "pg_collation_for pg_column_size pg_database_size pg_describe_object pg_encoding_to_char pg_has_role",
    "pg_indexam_has_property pg_index_column_has_property pg_indexes_size pg_is_other_temp_schema",
    "pg_options_to_table pg_partition_ancestors pg_partition_root pg_partition_tree",
    "pg_relation_is_publishable pg_relation_size pg_size_bytes pg_size_pretty pg_table_size",
    "pg_tablespace_location pg_tablespace_size pg_total_relation_size pg_typeof to_regclass",
    "to_regnamespace to_regproc to_regprocedure to_regrole to_regtype to_regcollation to_regoper",
    "to_regoperator to_regtypemod pg_available_extension_versions pg_available_extensions pg_basetype",
    "pg_char_to_encoding pg_collation_actual_version pg_column_compression pg_column_is_updatable",
    "pg_identify_object pg_index_has_property pg_relation_is_updatable pg_sequence_parameters",
    "pg_settings_get_flags row_security_active",
    # pg_dump 18 reads every sequence's counter at once. The counts of inserted rows are open too.
    "pg_get_sequence_data",
    *(
        f"pg_get_{name}"
        for name in words(
            "constraintdef expr function_arguments function_identity_arguments function_result",
            "function_sqlbody functiondef indexdef keywords partition_constraintdef partkeydef ruledef",
            "serial_sequence statisticsobjdef statisticsobjdef_columns statisticsobjdef_expressions",
            "triggerdef userbyid viewdef acl function_arg_default replica_identity_index",
        )
    ),
    *(
        f"pg_{name}_is_visible"
        for name in words(
            "collation conversion function opclass operator opfamily statistics_obj table ts_config ts_dict",
            "ts_parser ts_template type",
        )
    ),
    *(
        f"has_{name}_privilege"
        for name in words(
            "any_column column database foreign_data_wrapper function language largeobject parameter schema",
            "sequence server table tablespace type",
        )
    ),
)

# Columns of the safe functions that return rows. `x.name` is otherwise read as the call `name(x)`.
FIELDS = words(
    "key value ordinality x n grantor grantee privilege_type is_grantable option_name option_value word",
    "relid parentrelid isleaf level tokid alias description",
)

# These accept a whole row, and `table.name` is `name(table)` if the table has no such column.
OF_ROWS = words(
    "any_value array_agg concat hash_record json_agg json_agg_strict json_build_array",
    "json_build_object jsonb_agg jsonb_agg_strict jsonb_build_array jsonb_build_object pg_column_size",
    "quote_literal quote_nullable record_out record_send row_to_json to_json to_jsonb",
)

SEQUENCE_WRITERS = words("nextval setval")

# These run SQL given as text, touch files or large objects, or reach other servers. Some are extensions'.
_ADMIN = words(
    "set_config ts_stat ts_rewrite connectby xpath_table loread lowrite lo_close lo_creat lo_create",
    "lo_export lo_from_bytea lo_get lo_import lo_lseek lo_lseek64 lo_open lo_put lo_tell lo_tell64",
    "lo_truncate lo_truncate64 lo_unlink get_raw_page bt_page_items gin_clean_pending_list http http_get",
    "http_post http_put http_patch http_delete http_head heap_force_kill heap_force_freeze",
)
_ADMIN_PREFIXES = tuple(
    words(
        "pg_ dblink crosstab postgres_fdw_ binary_upgrade_ brin_summarize_ brin_desummarize_",
        "query_to_xml cursor_to_xml table_to_xml schema_to_xml database_to_xml",
    )
)
_ORDINARY_PREFIXES = ("pg_advisory_", "pg_try_advisory_", "pg_notify", "pg_sleep_")


def is_ordinary_builtin(name: str) -> bool:
    """Others can notice it, so it is a `call`, but it reads and changes no data."""
    return name.startswith(_ORDINARY_PREFIXES)


def is_admin(name: str) -> bool:
    return name in _ADMIN or (name.startswith(_ADMIN_PREFIXES) and not is_ordinary_builtin(name))

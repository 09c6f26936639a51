//! Each case spells a set of options for both products, and says where their records are known to differ.

pub struct Case {
    pub name: &'static str,
    /// This text follows `[format]`. Here and in the other fields, `@` stands for the topic prefix.
    pub format: &'static str,
    pub source: &'static [(&'static str, &'static [&'static str])],
    /// Each line is one `key=value`.
    pub debezium: &'static str,
    pub topics: &'static [&'static str],
    /// Topics that neither may create.
    pub absent: &'static [&'static str],
    /// Each entry names a topic and a field's path. A difference that is not listed fails the test, and so does one
    /// that is gone.
    pub differences: &'static [(&'static str, &'static str)],
}

const PLAIN: Case = Case {
    name: "",
    format: "",
    source: &[],
    debezium: "",
    topics: &[],
    absent: &[],
    differences: &[],
};
const WHOLE_VALUE: &str = "";
const TYPED: &[&str] = &["@.shop.kinds", "@.shop.typed_key"];

/// The binlog does not hold a column's default.
const NO_DEFAULT: [(&str, &str); 2] = [
    ("@.shop.kinds", "schema.fields.before.fields.fallback.default"),
    ("@.shop.kinds", "schema.fields.after.fields.fallback.default"),
];

pub const CASES: &[Case] = &[
    Case {
        name: "schemas and truncates",
        format: "type = 'debezium'\nkey_schemas = true\nvalue_schemas = true\nskip = []",
        debezium: "schemas\nskipped.operations=none",
        topics: &["@.shop.kinds", "@.shop.typed_key", "@.shop.orders_1", "@.shop.visits"],
        differences: &[
            NO_DEFAULT[0],
            NO_DEFAULT[1],
            // Debezium gives a statement no thread, and its time in whole milliseconds.
            ("@.shop.orders_1", "payload.source.thread"),
            ("@.shop.orders_1", "payload.source.ts_us"),
            ("@.shop.orders_1", "payload.source.ts_ns"),
        ],
        ..PLAIN
    },
    Case {
        name: "doubles, precise bigints, Connect's times and hex",
        format: "value_schemas = true\nkey_schemas = true
            decimals = 'double'\nunsigned_bigints = 'precise'\ntimes = 'connect'\nbinary = 'hex'",
        debezium: "schemas\ndecimal.handling.mode=double\nbigint.unsigned.handling.mode=precise
            time.precision.mode=connect\nbinary.handling.mode=hex",
        topics: TYPED,
        differences: &[
            NO_DEFAULT[0],
            NO_DEFAULT[1],
            // Connect writes its own dates into headers as bare text, which is not JSON.
            ("@.shop.typed_key", "headers.__debezium.newkey"),
            ("@.shop.typed_key", "headers.__debezium.oldkey"),
        ],
        ..PLAIN
    },
    Case {
        name: "strings, ISO times and base64",
        format: "value_schemas = true\nkey_schemas = true\ndecimals = 'string'\ntimes = 'isostring'\nbinary = 'base64'",
        debezium: "schemas\ndecimal.handling.mode=string\ntime.precision.mode=isostring\nbinary.handling.mode=base64",
        topics: TYPED,
        differences: &NO_DEFAULT,
        ..PLAIN
    },
    Case {
        name: "nanoseconds, URL-safe base64, and flattening that drops deletes",
        format: "value_schemas = true\nkey_schemas = true\ntimes = 'nanoseconds'\nbinary = 'base64_url_safe'
            flatten = { deletes = 'drop' }",
        debezium: "schemas\ntime.precision.mode=nanoseconds\nbinary.handling.mode=base64-url-safe
            flatten\ntransforms.flat.delete.tombstone.handling.mode=drop",
        topics: TYPED,
        differences: &[("@.shop.kinds", "schema.fields.fallback.default")],
        ..PLAIN
    },
    Case {
        name: "microseconds, included tables and columns, skipped updates, and no tombstones",
        format: "times = 'microseconds'\ncolumns = ['shop.kinds.d*', 'shop.kinds.t0', 'shop.*.ID']
            skip = ['update', 'truncate']\ntombstones = false",
        source: &[("tables", &["shop.kinds", "shop.orders_*", "shop.visits", "shop.finish"])],
        debezium: r"time.precision.mode=microseconds
            table.include.list=shop.kinds,shop.orders_.*,shop.visits,shop.finish
            column.include.list=shop\.kinds\.d.*,shop.kinds.t0,shop\..*\.ID
            skipped.operations=u,t
            tombstones.on.delete=false",
        topics: &["@.shop.kinds", "@.shop.orders_1", "@.shop.orders_2", "@.shop.visits"],
        absent: &["@.shop.customers"],
        ..PLAIN
    },
    Case {
        name: "excluded, masked, hashed and truncated columns, and custom keys",
        format: "value_schemas = true\nkey_schemas = true\nunmasked_keys = true
            exclude_columns = ['*.*.password', 'shop.orders_2.id']
            mask = [{ columns = ['shop.customers.card'], length = 6 }]
            truncate = [{ columns = ['shop.customers.bio', 'shop.customers.photo'], length = 4 }]
            hash = [
                { columns = ['shop.customers.email'], salt = 'pepper', input = 'java' },
                { columns = ['shop.accounts.login'], salt = 'pepper' },
                { columns = ['shop.customers.phone'], salt = 'thyme', algorithm = 'sha512', length = 20 },
            ]
            keys = [
                { tables = ['shop.customers'], columns = ['region', 'id'] },
                { tables = ['shop.vis*'], columns = ['page'] },
            ]",
        source: &[("exclude_tables", &["shop.kinds"])],
        debezium: r"schemas
            table.exclude.list=shop.kinds
            column.exclude.list=.*\.password,shop.orders_2.id
            column.mask.with.6.chars=shop.customers.card
            column.truncate.to.4.chars=shop.customers.bio,shop.customers.photo
            column.mask.hash.SHA-256.with.salt.pepper=shop.customers.email
            column.mask.hash.v2.SHA-256.with.salt.pepper=shop.accounts.login
            column.mask.hash.v2.SHA-512.with.salt.thyme=shop.customers.phone
            message.key.columns=shop.customers:region,id;shop.vis.*:page",
        topics: &["@.shop.customers", "@.shop.accounts", "@.shop.orders_2", "@.shop.visits"],
        absent: &["@.shop.kinds"],
        ..PLAIN
    },
    Case {
        name: "routes, and skipped deletes",
        format: r"value_schemas = true
            key_schemas = true
            skip = ['delete', 'truncate']
            [[format.routes]]
            regex = '(.*)\.shop\.orders_\d'
            topic = '$1_all.orders'
            [[format.routes]]
            regex = '(.*)\.shop\.customers'
            topic = '$1.people'
            key_field = 'origin'
            key_regex = '.*\.(.*)'
            key_value = '{shard}/$1'
            [[format.routes]]
            regex = '(.*)\.shop\.(accounts|visits)'
            topic = '$1.other.$2'
            unique_keys = false",
        debezium: r"schemas
            skipped.operations=d,t
            transforms=a,b,c
            transforms.a.type=io.debezium.transforms.ByLogicalTableRouter
            transforms.a.topic.regex=(.*)\.shop\.orders_\d
            transforms.a.topic.replacement=$1_all.orders
            transforms.b.type=io.debezium.transforms.ByLogicalTableRouter
            transforms.b.topic.regex=(.*)\.shop\.customers
            transforms.b.topic.replacement=$1.people
            transforms.b.key.field.name=origin
            transforms.b.key.field.regex=.*\.(.*)
            transforms.b.key.field.replacement=s1/$1
            transforms.c.type=io.debezium.transforms.ByLogicalTableRouter
            transforms.c.topic.regex=(.*)\.shop\.(accounts|visits)
            transforms.c.topic.replacement=$1.other.$2
            transforms.c.key.enforce.uniqueness=false",
        topics: &["@_all.orders", "@.people", "@.other.accounts", "@.other.visits"],
        absent: &["@.shop.orders_1", "@.shop.customers"],
        ..PLAIN
    },
    Case {
        name: "the shard in the key, flattening with tombstones, and skipped inserts",
        format: "value_schemas = true\nkey_schemas = true\nshard_key_field = 'shard'\nskip = ['insert', 'truncate']\n[format.flatten]",
        debezium: r"schemas
            flatten
            skipped.operations=c,t
            transforms=shard,flat
            transforms.flat.delete.tombstone.handling.mode=delete-to-tombstone
            transforms.shard.type=io.debezium.transforms.ByLogicalTableRouter
            transforms.shard.topic.regex=(.*\.shop\..*)
            transforms.shard.topic.replacement=$1
            transforms.shard.key.field.name=shard
            transforms.shard.key.field.regex=.*
            transforms.shard.key.field.replacement=s1",
        topics: &["@.shop.customers", "@.shop.orders_1", "@.shop.visits"],
        ..PLAIN
    },
    Case {
        name: "flattening with each product's defaults",
        format: "value_schemas = true\nkey_schemas = true\n[format.flatten]",
        debezium: "schemas\nflatten",
        topics: &["@.shop.orders_2"],
        // Debezium's delete is a value whose payload is null. Tailrace's is a tombstone, which compaction heeds.
        differences: &[("@.shop.orders_2", WHOLE_VALUE)],
        ..PLAIN
    },
    Case {
        name: "rewritten deletes with added fields",
        format: "value_schemas = true\nkey_schemas = true\ntransactions = true
            [format.flatten]\ndeletes = 'rewrite'\nfield_prefix = '_'
            fields = ['op', 'table', 'source.ts_ms', 'source.db:database', 'snapshot', 'pos', 'transaction.total_order']",
        debezium: "schemas\nflatten\nprovide.transaction.metadata=true
            transforms.flat.delete.tombstone.handling.mode=rewrite\ntransforms.flat.add.fields.prefix=_
            transforms.flat.add.fields=op,table,source.ts_ms,source.db:database,snapshot,pos,transaction.total_order",
        topics: &["@.shop.orders_1", "@.shop.orders_2", "@.transaction"],
        ..PLAIN
    },
    Case {
        name: "rewritten deletes with tombstones and added headers",
        format: "[format.flatten]\ndeletes = 'rewrite_with_tombstone'\nheader_prefix = 'cdc.'
            headers = ['op', 'table:from', 'source.pos', 'query']",
        debezium: "flatten\ntransforms.flat.delete.tombstone.handling.mode=rewrite-with-tombstone
            transforms.flat.add.headers=op,table:from,source.pos,query\ntransforms.flat.add.headers.prefix=cdc.",
        topics: &["@.shop.orders_1", "@.shop.orders_2"],
        ..PLAIN
    },
    Case {
        name: "heartbeats, transactions and schema changes",
        format: "value_schemas = true\nkey_schemas = true
            heartbeat_interval = '500ms'\ntransactions = true\nschema_changes = true",
        debezium: "schemas\nheartbeat.interval.ms=500\nprovide.transaction.metadata=true\ninclude.schema.changes=true",
        topics: &["@.shop.orders_1", "@.shop.customers", "@.transaction", "@", HEARTBEATS],
        differences: &[
            // Tailrace keeps no history of schemas, from which to describe a table.
            ("@", "payload.tableChanges.0.table"),
            ("@", "schema.fields.tableChanges.items.fields.table"),
            // Debezium rewrites a DROP.
            ("@", "payload.ddl"),
            // It gives a statement no thread, and its time in whole milliseconds.
            ("@", "payload.source.thread"),
            ("@", "payload.source.ts_us"),
            ("@", "payload.source.ts_ns"),
        ],
        ..PLAIN
    },
];

pub const HEARTBEATS: &str = "__debezium-heartbeat.@";

impl Case {
    pub fn debezium_settings(&self) -> Vec<(&'static str, &'static str)> {
        const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";
        let expand = |line: &'static str| match line.trim() {
            "schemas" => vec![
                ("key.converter.schemas.enable", "true"),
                ("value.converter.schemas.enable", "true"),
            ],
            "flatten" => {
                vec![
                    ("transforms", "flat"),
                    ("transforms.flat.type", "io.debezium.transforms.ExtractNewRecordState"),
                ]
            }
            line => vec![line.split_once('=').expect("key=value")],
        };
        let converters = [
            ("key.converter", JSON),
            ("key.converter.schemas.enable", "false"),
            ("value.converter", JSON),
            ("value.converter.schemas.enable", "false"),
        ];
        converters
            .into_iter()
            .chain(self.debezium.lines().flat_map(expand))
            .collect()
    }
}

//! This module has a proxy that gives false answers for a catalog or a store; see `catalogs/proxy.py`.

use serde_json::{Value, json};

use super::{Lake, listening, python, script};
use crate::process::Process;
use crate::{machine, wait};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lie {
    /// Every request gets a 404 with this type of error, or with no body.
    NotFound(Option<&'static str>),
    /// Every request is sent on to the real server with this status.
    Redirect(u16),
    /// Every request gets this status, and is told to come again in a second.
    Busy(u16),
    /// Each commit gets this status, and does not reach the catalog.
    CommitFails(u16),
    /// Each commit takes effect, and then gets this status.
    CommitLandsAndFails(u16),
    /// Each commit is answered as a load of its table is.
    CommitIgnored,
    /// Each of Glue's actions gets this exception.
    Glue(&'static str),
}

impl Lie {
    /// These are a sample of each kind that a REST catalog, or a proxy before it, may tell.
    pub const OF_REST: [Self; 13] = [
        Self::NotFound(Some("NoSuchTableException")),
        Self::NotFound(Some("NoSuchNamespaceException")),
        Self::NotFound(Some("NoSuchWarehouseException")),
        Self::NotFound(None),
        Self::Redirect(302),
        Self::Redirect(307),
        Self::Busy(429),
        Self::Busy(503),
        Self::CommitFails(500),
        Self::CommitLandsAndFails(502),
        Self::CommitLandsAndFails(503),
        Self::CommitLandsAndFails(409),
        Self::CommitIgnored,
    ];

    fn answer(self, server: &str) -> Value {
        const COMMIT: &str = "add-snapshot";
        match self {
            Self::NotFound(None) => json!({"status": 404}),
            Self::NotFound(Some(kind)) => {
                let error = json!({"error": {"type": kind, "message": "it is not there", "code": 404}});
                json!({"status": 404, "body": error.to_string()})
            }
            Self::Redirect(status) => json!({"status": status, "headers": {"location": format!("{server}{{path}}")}}),
            Self::Busy(status) => json!({"status": status, "headers": {"retry-after": "1"}}),
            Self::CommitFails(status) => json!({"status": status, "only": COMMIT}),
            Self::CommitLandsAndFails(status) => json!({"status": status, "only": COMMIT, "forwards": true}),
            Self::CommitIgnored => json!({"as_get": true, "only": COMMIT}),
            Self::Glue(exception) => {
                json!({"status": 400, "only": "AWSGlue.", "body": json!({"__type": exception}).to_string()})
            }
        }
    }
}

pub struct LyingProxy {
    _process: Process,
    pub uri: String,
    server: String,
}

impl LyingProxy {
    /// It tells the truth until it is told otherwise.
    fn start(server: &str) -> Self {
        let (mut command, port) = (python("python"), machine::free_port());
        let server_port = server
            .strip_prefix("http://127.0.0.1:")
            .expect("the server is on loopback");
        command
            .arg(script("catalogs/proxy.py"))
            .arg(port.to_string())
            .arg(server_port);
        let process = listening("the lying proxy", command, port);
        Self {
            _process: process,
            uri: format!("http://127.0.0.1:{port}"),
            server: server.into(),
        }
    }

    pub fn lie(&self, lie: Lie) {
        self.answer(lie.answer(&self.server));
    }

    /// This method sets an answer in the terms of `proxy.py`.
    pub fn answer(&self, answer: Value) {
        self.order("lie", answer);
    }

    pub fn tell_the_truth(&self) {
        self.answer(Value::Null);
    }

    /// This function returns how often the present lie has been told.
    pub fn lies_told(&self) -> u64 {
        self.order("count", Value::Null).as_u64().unwrap()
    }

    /// The latest requests, each with its `method`, `path`, `headers` and `body`.
    pub fn requests(&self) -> Vec<Value> {
        serde_json::from_value(self.order("requests", Value::Null)).unwrap()
    }

    fn order(&self, what: &str, body: Value) -> Value {
        let mut response = wait::http()
            .put(format!("{}/_proxy/{what}", self.uri))
            .send(body.to_string())
            .unwrap();
        response.body_mut().with_config().limit(u64::MAX).read_json().unwrap()
    }
}

impl Lake {
    /// Pipelines reach the catalog through a proxy from now on. The readers still go to the real one.
    pub fn proxy_catalog(&mut self) -> LyingProxy {
        self.proxy("uri")
    }

    /// This does the same for S3.
    pub fn proxy_store(&mut self) -> LyingProxy {
        self.proxy("s3_endpoint")
    }

    fn proxy(&mut self, setting: &str) -> LyingProxy {
        let (.., address) = self
            .settings
            .iter_mut()
            .find(|(_, key, _)| *key == setting)
            .expect("the lake has a server");
        let path_start = address
            .match_indices('/')
            .nth(2)
            .map_or(address.len(), |(index, _)| index);
        let proxy = LyingProxy::start(&address[..path_start]);
        address.replace_range(..path_start, &proxy.uri);
        proxy
    }
}

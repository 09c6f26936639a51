//! This module turns the server's errors into ours.

use tailrace_change::{Error, ErrorKind};

use super::{Cursor, Host, quote};

pub struct Failure {
    /// This is the SQLSTATE, if the server has given one.
    pub code: String,
    pub error: Error,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            code: String::new(),
            error,
        }
    }
}

impl Host {
    /// `doing` completes "cannot ...".
    pub fn unavailable(&self, doing: &str, cause: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!("{}: cannot {doing}: {cause}", self.address),
            "Check that the server is up and reachable at this address.",
        )
    }

    pub fn silent(&self, doing: &str) -> Error {
        Error {
            fix: "Check the server and the network, or raise source.read_timeout.".into(),
            ..self.unavailable(doing, "no answer came in time")
        }
    }

    pub fn unexpected(&self, doing: &str) -> Error {
        Error {
            fix: "Connect straight to PostgreSQL 14 or later, not through a pooler.".into(),
            ..self.unavailable(doing, "the answer has an unknown form")
        }
    }

    /// This method reads an ErrorResponse.
    pub fn refused(&self, doing: &str, response: &[u8]) -> Failure {
        let (mut fields, mut code, mut message) = (Cursor(response), String::new(), String::new());
        while let Some((kind, text)) = fields.u8().zip(fields.terminated()) {
            match kind {
                b'C' => code = String::from_utf8_lossy(text).into(),
                b'M' => message = String::from_utf8_lossy(text).into(),
                _ => {}
            }
        }
        // The messages of this class quote the value.
        if code.starts_with("22") {
            message = "a value does not fit its type or the encoding UTF-8".into();
        }
        let mut error = self.unavailable(doing, format_args!("{message} (error {code})"));
        let user = quote(&self.login.user());
        let (kind, fix) = match &*code {
            "28P01" => (
                ErrorKind::PermissionDenied,
                "Correct source.user and source.password.".into(),
            ),
            "28000" => (
                ErrorKind::PermissionDenied,
                "Correct source.user and [source.tls], or allow this client in pg_hba.conf.".into(),
            ),
            "42501" if doing == super::host::REPLICATE => (
                ErrorKind::PermissionDenied,
                format!("ALTER ROLE {user} REPLICATION; or on RDS: GRANT rds_replication TO {user};"),
            ),
            "42501" => (
                ErrorKind::PermissionDenied,
                "`tailrace check` prints the statement that grants it.".into(),
            ),
            "3D000" => (ErrorKind::Config, "Correct source.database.".into()),
            "22021" | "22P05" => (
                ErrorKind::Unsupported,
                "Correct the text that is not valid in the database's encoding.".into(),
            ),
            "53400" => (
                ErrorKind::Blocked,
                "Drop a replication slot that is not used, or raise max_replication_slots.".into(),
            ),
            "53300" => (ErrorKind::Blocked, "Raise max_connections or max_wal_senders.".into()),
            "55P03" => (
                ErrorKind::Blocked,
                "The read goes on once the table is no longer locked.".into(),
            ),
            "42P01" | "42703" => (
                ErrorKind::Interrupted,
                "DDL has changed the table, so it is read again.".into(),
            ),
            _ => (error.kind, error.fix.clone()),
        };
        // A login that has worked may work again, once a rotated secret has reached every server.
        let is_rotating = code.starts_with("28") && self.login.has_worked();
        error.kind = if is_rotating { ErrorKind::Blocked } else { kind };
        error.fix = fix;
        Failure { code, error }
    }
}

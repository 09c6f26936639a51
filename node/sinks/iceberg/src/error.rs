use tailrace_change::{Error, ErrorKind, TableName, causes};
use tailrace_supervision::catching;

/// This function wraps a library's error in reading or making Arrow, Parquet or Iceberg's own files. `doing` completes
/// "cannot ...".
pub fn cannot<E: std::error::Error>(doing: &str) -> impl FnOnce(E) -> Error {
    move |error| {
        let fix = "Check that the warehouse is reachable and whole, and that the data folder's disk has room.";
        Error::new(
            ErrorKind::Unavailable,
            format!("cannot {doing}: {}", causes(&error)),
            fix,
        )
    }
}

pub fn absent(table: &TableName) -> Error {
    Error::new(
        ErrorKind::Blocked,
        format!("the catalog does not show Iceberg table {table}"),
        "If it was dropped, fill a new one with `tailrace copy PIPELINE TABLE`, or give it up with `tailrace accept`. \
         Otherwise check the catalog, and what Tailrace may see there.",
    )
}

pub fn replaced(target: &TableName) -> Error {
    Error::new(
        ErrorKind::Interrupted,
        format!("Iceberg table {target} has been replaced"),
        "The task starts again, and repairs it.",
    )
}

/// Work that ended halfway must count as failed, however it ended.
pub async fn panic_as_error<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let outcome = catching(work).await;
    outcome.unwrap_or_else(|| Err(Error::of(ErrorKind::Internal, "a defect in Tailrace, shown in the log")))
}

/// This error says why a table cannot take a source table's rows. Only `Failed` stops the task; the others park that
/// table.
pub enum TableError {
    Unfit(Error),
    /// The catalog or the store refuses this table alone, and may stop doing so.
    Denied(Error),
    Failed(Error),
}

impl TableError {
    pub fn unfit(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Unfit(Error::new(ErrorKind::Unsupported, cause, fix))
    }

    pub fn into_error(self) -> Error {
        let (Self::Unfit(error) | Self::Denied(error) | Self::Failed(error)) = self;
        Error {
            fix: format!("{}.", error.fix.trim_end_matches('.')),
            ..error
        }
    }
}

impl From<Error> for TableError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

//! These tests cover the source on odd values, odd keys, odd settings and changing schemas, on MySQL and on MariaDB.
//!
//! With `TAILRACE_LONG` set, the random and the exhaustive tests do many times more.

mod charsets;
mod columns;
mod copying;
mod json;
mod logging;
mod mariadb;
mod random;
mod settings;
mod stream;
mod table;

/// A test does `quick`, or in the long mode `long`.
fn amount<T>(quick: T, long: T) -> T {
    if std::env::var_os("TAILRACE_LONG").is_some() {
        long
    } else {
        quick
    }
}

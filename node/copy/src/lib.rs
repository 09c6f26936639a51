//! Copies tables beside a running log.

//! Notices that the reader of the output has gone, as `head` does once it has its lines.

use std::os::fd::RawFd;
use std::process::ExitCode;
use std::time::Duration;

/// A shell reports this code for a program that SIGPIPE has ended. It must not be 0, since the work is unfinished.
const BROKEN_PIPE: u8 = 141;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn exit_code() -> ExitCode {
    ExitCode::from(BROKEN_PIPE)
}

pub fn is_stdout_closed() -> bool {
    is_closed(libc::STDOUT_FILENO)
}

/// This function says whether `run` has nobody left to write for. One that prints no records goes on while its log is
/// read.
pub fn is_abandoned(prints_records: bool) -> bool {
    is_stdout_closed() && (prints_records || is_closed(libc::STDERR_FILENO))
}

pub async fn until_abandoned(prints_records: bool) {
    while !is_abandoned(prints_records) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A pipe without a reader reports an error. A terminal or a socket that has gone reports a hang-up too, and is left
/// out, since a job under `nohup` or systemd must outlast those.
#[allow(unsafe_code)]
fn is_closed(fd: RawFd) -> bool {
    let mut request = libc::pollfd {
        fd,
        events: 0,
        revents: 0,
    };
    // SAFETY: the pointer is to one valid `pollfd`, and the call returns at once.
    let ready = unsafe { libc::poll(&raw mut request, 1, 0) };
    ready == 1 && request.revents == libc::POLLERR
}

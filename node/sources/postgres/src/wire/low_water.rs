//! The server sends each row in a packet of its own, and each packet would wake a thread, even while its reader sleeps. A
//! high low-water mark keeps the kernel from announcing them.

use std::os::fd::RawFd;

use libc::c_int;

const RAISED_BYTES: c_int = 256 << 10;

/// The socket's low-water mark is raised while this lives. Linux announces the bytes that have come once it is lowered.
pub struct RaisedLowWater(RawFd);

impl RaisedLowWater {
    pub fn of(socket: RawFd) -> Self {
        set(socket, RAISED_BYTES);
        Self(socket)
    }
}

impl Drop for RaisedLowWater {
    fn drop(&mut self) {
        set(self.0, 1);
    }
}

/// A socket that refuses the option only wakes its reader more often.
#[allow(unsafe_code)]
fn set(socket: RawFd, bytes: c_int) {
    let (value, length) = ((&raw const bytes).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: The call only reads `bytes`, which outlives it.
    unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, length) };
}

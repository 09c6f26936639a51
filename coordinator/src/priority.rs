//! This module lets the control plane's threads run ahead of the data plane's, and of other programs, when every core
//! is busy. They need little time, but a renewal or a heartbeat that waits for a core can cost a lease.

/// A thread this many steps of `nice` ahead gets about nine times the share of a core.
#[cfg(target_os = "linux")]
const STEPS: libc::c_int = 10;

/// This function returns one that puts the thread that calls it ahead of the present one. Linux allows that with
/// `CAP_SYS_NICE` or a limit such as systemd's `LimitNICE=-10`, and otherwise the thread stays as it is.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(crate) fn raiser() -> impl Fn() + Send + Sync {
    // SAFETY: the call takes and returns only integers.
    let raised = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) } - STEPS;
    move || {
        // SAFETY: the call takes only integers. On Linux it applies to the calling thread alone.
        let _ = unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, raised) };
    }
}

/// Other systems keep one priority for the whole process.
#[cfg(not(target_os = "linux"))]
pub(crate) fn raiser() -> impl Fn() + Send + Sync {
    || {}
}

//! This library is preloaded into a node, and stands in for four calls of libc. Its faults would otherwise need root.
//!
//! `CHAOS_MACHINE` names a file of three native 64-bit integers, which the suite changes while the node runs.
//! Nothing here allocates, since an allocator may ask for the time.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::net::Ipv4Addr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use libc::{clockid_t, off64_t, size_t, sockaddr, sockaddr_in, socklen_t, ssize_t, timespec};

#[repr(C)]
struct Machine {
    /// The IPv4 address of this node's proxies, which takes the place of 127.0.0.1.
    gateway: AtomicI64,
    clock_offset_seconds: AtomicI64,
    disk_is_full: AtomicI64,
}

fn machine() -> &'static Machine {
    static MACHINE: OnceLock<&Machine> = OnceLock::new();
    // SAFETY: the mapping is checked, is never removed, and holds only atomics, for which any bytes are valid.
    MACHINE.get_or_init(|| unsafe {
        let file = libc::open(libc::getenv(c"CHAOS_MACHINE".as_ptr()), libc::O_RDWR);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let mapped = libc::mmap(
            std::ptr::null_mut(),
            size_of::<Machine>(),
            access,
            libc::MAP_SHARED,
            file,
            0,
        );
        if mapped == libc::MAP_FAILED {
            libc::abort();
        }
        &*mapped.cast()
    })
}

/// # Safety
/// As connect(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the caller vouches for the address, and its family says what it is.
    unsafe {
        if c_int::from((*address).sa_family) != libc::AF_INET {
            return libc::syscall(libc::SYS_connect, socket, address, length) as c_int;
        }
        let mut address = address.cast::<sockaddr_in>().read_unaligned();
        if address.sin_addr.s_addr == Ipv4Addr::LOCALHOST.to_bits().to_be() {
            address.sin_addr.s_addr = (machine().gateway.load(Relaxed) as u32).to_be();
        }
        libc::syscall(libc::SYS_connect, socket, &raw const address, length) as c_int
    }
}

/// # Safety
/// As clock_gettime(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    // SAFETY: the caller vouches for `time`.
    unsafe {
        let outcome = libc::syscall(libc::SYS_clock_gettime, clock, time) as c_int;
        if outcome == 0 && clock == libc::CLOCK_REALTIME {
            (*time).tv_sec += machine().clock_offset_seconds.load(Relaxed);
        }
        outcome
    }
}

/// The node's store writes at offsets, and its log does not, so the log goes on.
///
/// # Safety
/// As pwrite(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite64(file: c_int, bytes: *const c_void, count: size_t, offset: off64_t) -> ssize_t {
    // SAFETY: the caller vouches for the bytes.
    unless_full(|| unsafe { libc::syscall(libc::SYS_pwrite64, file, bytes, count, offset) }) as ssize_t
}

#[unsafe(no_mangle)]
pub extern "C" fn ftruncate64(file: c_int, length: off64_t) -> c_int {
    // SAFETY: the call takes no pointer.
    unless_full(|| unsafe { libc::syscall(libc::SYS_ftruncate, file, length) }) as c_int
}

fn unless_full(call: impl FnOnce() -> i64) -> i64 {
    if machine().disk_is_full.load(Relaxed) == 0 {
        return call();
    }
    // SAFETY: errno's place is valid for as long as the thread lives.
    unsafe { *libc::__errno_location() = libc::ENOSPC };
    -1
}

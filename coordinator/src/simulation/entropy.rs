//! This module makes a thread's randomness follow from a seed. The order of hash maps, tokio's choice among ready
//! branches and waiters, and `rand` all start from libc's `getrandom`, which the test binary replaces.

use std::{cell::RefCell, ffi::c_uint, fs::File, io::Read};

use rand::{Rng, SeedableRng, rngs::StdRng};

thread_local! {
    static SEEDED: RefCell<Option<StdRng>> = const { RefCell::new(None) };
}

/// The thread must be new, since each of those asks only once.
pub fn seed_this_thread(seed: u64) {
    SEEDED.set(Some(StdRng::seed_from_u64(seed)));
}

/// # Safety
/// `buffer` must have room for `length` bytes.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: c_uint) -> isize {
    // Callers probe for the function with an empty buffer, which may be null.
    if length == 0 {
        return 0;
    }
    // SAFETY: the caller gives room for `length` bytes, and they are initialised before the slice is made.
    let bytes = unsafe {
        buffer.write_bytes(0, length);
        std::slice::from_raw_parts_mut(buffer, length)
    };
    SEEDED.with_borrow_mut(|seeded| match seeded {
        Some(random) => random.fill_bytes(bytes),
        None => File::open("/dev/urandom")
            .and_then(|mut file| file.read_exact(bytes))
            .expect("no /dev/urandom"),
    });
    length as isize
}

//! This module has a `tailrace node` on a machine of its own, as far as the shim can make it seem so.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use testbed::process::Signal;
use testbed::{Tailrace, machine};

use crate::journal::Journal;
use crate::network::gateway;
use crate::stage::ZONES;

/// The places in the file that the shim reads.
const GATEWAY: u64 = 0;
const CLOCK_OFFSET: u64 = 8;
const DISK_IS_FULL: u64 = 16;

pub struct Node {
    pub index: usize,
    pub tailrace: Tailrace,
    pub data_dir: PathBuf,
    machine: File,
}

impl Node {
    /// The first founds the cluster.
    pub fn start(index: usize, addresses: &[String], without: Option<&str>) -> Self {
        let (data_dir, path) = (machine::scratch("data"), machine::scratch("machine").join("settings"));
        let machine = File::create(&path).unwrap();
        machine.set_len(24).unwrap();
        machine
            .write_all_at(&i64::from(gateway(index).to_bits()).to_ne_bytes(), GATEWAY)
            .unwrap();
        let shim = std::env::current_exe()
            .unwrap()
            .with_file_name("libtailrace_chaos_shim.so");
        assert!(shim.exists(), "{} is missing; `./dev chaos` builds it", shim.display());
        let mut environment = vec![
            ("LD_PRELOAD", shim.to_str().unwrap()),
            ("CHAOS_MACHINE", path.to_str().unwrap()),
        ];
        environment.extend(without.map(|safeguard| ("TAILRACE_TEST_WITHOUT", safeguard)));

        let (folder, peers) = (data_dir.to_str().unwrap(), addresses.join(","));
        let own = [
            "node",
            "--data-dir",
            folder,
            "--listen",
            &addresses[index],
            "--zone",
            ZONES[index],
        ];
        let joining = [&own[..], &["--join", &peers]].concat();
        let mut tailrace = Tailrace::spawn_with(if index == 0 { &own } else { &joining }, &environment);
        tailrace.address();
        // After a wipe the founder must join too.
        tailrace.arguments = joining.into_iter().map(String::from).collect();
        Self {
            index,
            tailrace,
            data_dir,
            machine,
        }
    }

    pub fn kill(&mut self, journal: &Journal) {
        self.tailrace.process.kill();
        journal.history.lock().died(self.index);
    }

    pub fn stop(&mut self, journal: &Journal) {
        self.tailrace.stop();
        journal.history.lock().died(self.index);
    }

    pub fn start_again(&mut self) {
        self.tailrace.start_again();
        self.tailrace.address();
    }

    pub fn freeze_while(&mut self, journal: &Journal, meanwhile: impl FnOnce()) {
        let since = journal.now();
        self.tailrace.process.signal(Signal::SIGSTOP);
        meanwhile();
        self.tailrace.process.signal(Signal::SIGCONT);
        journal.history.lock().thawed(self.index, since);
    }

    pub fn wipe(&self) {
        std::fs::remove_dir_all(&self.data_dir).unwrap();
    }

    pub fn set_clock_offset(&self, days: i64) {
        self.machine
            .write_all_at(&(days * 86_400).to_ne_bytes(), CLOCK_OFFSET)
            .unwrap();
    }

    pub fn set_disk_full(&self, is_full: bool) {
        self.machine
            .write_all_at(&i64::from(is_full).to_ne_bytes(), DISK_IS_FULL)
            .unwrap();
    }
}

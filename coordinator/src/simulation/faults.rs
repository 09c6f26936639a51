//! This module inflicts faults and heals them.

use tracing::info;

use super::{
    host::Disk,
    network::{LinkFault, Millis, Path},
    world::World,
};

/// Each fault hits a set of hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The process is killed, and its connections reset.
    Crash,
    /// The machine goes, and nobody is told.
    PowerLoss,
    /// The process crashes, and its data folder is lost.
    Wipe,
    /// The process gets SIGTERM.
    Stop,
    /// The process is frozen while its clock goes on.
    Freeze,
    /// Nothing passes between the set and the rest.
    Partition,
    /// Nothing reaches the set.
    Deaf,
    /// Nothing leaves the set.
    Mute,
    /// The set can call the rest, but not be called.
    Unreachable,
    /// The set can be called, but cannot call.
    CannotCall,
    /// Nothing passes between the set and this one host.
    CutFrom(usize),
    SlowLinks(Millis),
    /// The calls that the set starts are slow to arrive, for as long as they last.
    SlowCalls(Millis),
    SlowDisk(Millis),
    /// Tasks take so long to stop.
    SlowTasks(Millis),
}

#[must_use]
pub struct ActiveFault {
    pub fault: Fault,
    pub hosts: Vec<usize>,
    rule: u64,
}

impl World {
    pub fn inflict(&mut self, fault: Fault, hosts: &[usize]) -> ActiveFault {
        info!("FAULT {fault:?} of {hosts:?}");
        for &index in hosts {
            match fault {
                Fault::Crash | Fault::PowerLoss => self.crash(index),
                Fault::Wipe => {
                    self.crash(index);
                    self.hosts[index].disk = Disk::default();
                }
                Fault::Stop => self.hosts[index].terminate(),
                Fault::Freeze => self.hosts[index].is_frozen = true,
                Fault::SlowDisk(delay) => self.hosts[index].disk_delay = delay,
                Fault::SlowTasks(delay) => self.set_stop_delay(index, delay),
                _ => {}
            }
        }
        let harm = match fault {
            Fault::SlowLinks(longest) => LinkFault::Delay(longest),
            Fault::SlowCalls(lag) => LinkFault::Lag(lag),
            _ => LinkFault::Cut,
        };
        let set = hosts.to_vec();
        let rule = self.network().harm(harm, move |path| harms(fault, &set, path));
        ActiveFault {
            fault,
            hosts: hosts.to_vec(),
            rule,
        }
    }

    pub fn heal(&mut self, active_fault: ActiveFault) {
        self.heal_with(active_fault, rand::random());
    }

    /// What had stalled on the way is either lost with its connections, or arrives late.
    pub fn heal_with(&mut self, ActiveFault { fault, hosts, rule }: ActiveFault, breaks_pipes: bool) {
        info!(breaks_pipes, "HEALED {fault:?} of {hosts:?}");
        self.network().lift(rule, breaks_pipes);
        for index in hosts {
            match fault {
                Fault::Crash | Fault::PowerLoss | Fault::Wipe | Fault::Stop => {
                    // The process is killed, as a service manager would kill one that is slow to stop.
                    if self.hosts[index].process.is_some() {
                        self.crash(index);
                    }
                    self.start(index);
                }
                Fault::Freeze => self.hosts[index].is_frozen = false,
                Fault::SlowDisk(_) => self.hosts[index].disk_delay = 0,
                Fault::SlowTasks(_) => self.set_stop_delay(index, 0),
                _ => {}
            }
        }
    }

    fn set_stop_delay(&mut self, index: usize, delay: Millis) {
        if let Some(process) = &mut self.hosts[index].process {
            process.data_plane.stop_delay = delay;
        }
    }
}

fn harms(fault: Fault, set: &[usize], path: Path) -> bool {
    let leaves = set.contains(&path.from);
    let crosses = leaves != set.contains(&path.to);
    let is_called_from_set = leaves != path.is_reply;
    crosses
        && match fault {
            Fault::Partition | Fault::PowerLoss | Fault::SlowLinks(_) => true,
            Fault::Deaf => !leaves,
            Fault::Mute => leaves,
            Fault::Unreachable => !is_called_from_set,
            Fault::SlowCalls(_) => leaves && !path.is_reply,
            Fault::CannotCall => is_called_from_set,
            Fault::CutFrom(other) => other == if leaves { path.to } else { path.from },
            _ => false,
        }
}

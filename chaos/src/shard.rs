//! This module has a primary and a replica, with the tool that fails over between them.

use testbed::{Load, MySql};

use crate::stage::ZONES;

pub struct Shard {
    pub index: usize,
    pub hosts: [MySql; 2],
    pub primary: usize,
}

impl Shard {
    pub fn start(index: usize) -> Self {
        // Each starts read-only, as it would under a failover tool, and is then given its role.
        let options = ["--read-only=ON", "--relay-log=relay", "--relay-log-recovery=ON"];
        let shard = Self {
            index,
            hosts: [(); 2].map(|()| MySql::start_with(&options)),
            primary: 0,
        };
        shard.assume_role(0);
        shard.assume_role(1);
        shard
    }

    pub fn host_in(&self, zone: &str) -> Option<usize> {
        (0..2).find(|host| ZONES[(self.index + host) % 3] == zone)
    }

    /// This method kills a host. If it is the primary, the replica takes over after `meanwhile`, having lost nothing.
    pub fn lose(&mut self, host: usize, load: &Load, meanwhile: impl FnOnce()) {
        if host != self.primary {
            return self.hosts[host].kill();
        }
        let [lost, successor] = self.hosts.get_disjoint_mut([host, 1 - host]).unwrap();
        lost.kill_once_replicated_to(successor);
        meanwhile();
        successor.promote();
        load.redirect(self.index, successor);
        self.primary = 1 - host;
    }

    pub fn start_again(&mut self, host: usize) {
        self.hosts[host].start_again();
        self.assume_role(host);
    }

    fn assume_role(&self, host: usize) {
        match host == self.primary {
            true => self.hosts[host].run("SET GLOBAL read_only = OFF"),
            false => self.hosts[host].follow(&self.hosts[self.primary]),
        }
    }
}

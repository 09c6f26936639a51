//! A GTID position of MariaDB is the last transaction of each replication domain.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DomainGtid {
    pub domain: u32,
    pub server: u32,
    pub sequence: u64,
}

impl fmt::Display for DomainGtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.domain, self.server, self.sequence)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Domains(BTreeMap<u32, DomainGtid>);

impl Domains {
    pub fn parse(text: &str) -> Option<Self> {
        let mut domains = Self::default();
        for gtid in text.split(',').map(str::trim).filter(|gtid| !gtid.is_empty()) {
            let (domain, rest) = gtid.split_once('-')?;
            let (server, sequence) = rest.split_once('-')?;
            domains.add(DomainGtid {
                domain: domain.parse().ok()?,
                server: server.parse().ok()?,
                sequence: sequence.parse().ok()?,
            });
        }
        Some(domains)
    }

    pub fn count(&self) -> u64 {
        self.0.values().fold(0, |sum, gtid| sum.saturating_add(gtid.sequence))
    }

    pub fn add(&mut self, gtid: DomainGtid) {
        self.0.insert(gtid.domain, gtid);
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// This method returns the last transactions of those domains in which `other` has not come as far.
    pub fn minus(&self, other: &Self) -> Self {
        let reached = |ours: &DomainGtid| {
            other
                .0
                .get(&ours.domain)
                .is_some_and(|theirs| theirs.sequence > ours.sequence || theirs == ours)
        };
        Self(
            self.0
                .iter()
                .filter(|(_, ours)| !reached(ours))
                .map(|(domain, ours)| (*domain, *ours))
                .collect(),
        )
    }

    pub fn has_server(&self, id: &str) -> bool {
        self.0.values().any(|gtid| id.parse() == Ok(gtid.server))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Domains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.values().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for Domains {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or(format!("{text:?} is not a MariaDB GTID position"))
    }
}

impl From<Domains> for String {
    fn from(domains: Domains) -> Self {
        domains.to_string()
    }
}

//! This module says what a topic takes and keeps.

use tailrace_change::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Topic {
    pub name: String,
    pub id: Option<String>,
    pub partitions: usize,
    pub may_write: bool,
    pub max_bytes: usize,
    /// The policy is `None` where the topic's settings may not be read.
    pub cleanup_policy: Option<String>,
    /// The topic may lose records otherwise than by compaction.
    pub may_expire: bool,
    /// The topic lacks these settings. Without them a failed broker can take committed records with it.
    pub missing_settings: Vec<String>,
}

impl Topic {
    pub fn is_compacted(&self) -> bool {
        self.cleanup_policy
            .as_ref()
            .is_some_and(|policy| policy.contains("compact"))
    }

    pub fn keyless_refusal(&self) -> Error {
        Error::new(
            ErrorKind::Config,
            format!("it has no key, and topic {} is compacted", self.name),
            "Give the table a key, in the source or in [[format.keys]], or set the topic's cleanup.policy to delete.",
        )
    }

    /// The cause names no topic, so that a thousand make one warning.
    pub fn durability_warning(&self) -> Option<Error> {
        if self.missing_settings.is_empty() {
            return None;
        }
        let name = &self.name;
        let settings = self.missing_settings.join(",");
        let cause = format!("topics lack {settings}, so a failed broker can take committed records with it");
        let fix = format!("For each, as for this one: kafka-configs.sh --alter --topic {name} --add-config {settings}");
        Some(Error::new(ErrorKind::Blocked, cause, fix))
    }

    /// This method fails if the topic cannot keep checkpoints, and otherwise returns the doubts about it.
    pub fn checkpoint_warnings(&self) -> Result<Vec<Error>> {
        let unknown_policy = self.require_fit_for_checkpoints()?;
        Ok(unknown_policy.into_iter().chain(self.durability_warning()).collect())
    }

    /// This method refuses a topic that would let checkpoints expire. It gives a warning if that cannot be told.
    fn require_fit_for_checkpoints(&self) -> Result<Option<Error>> {
        let name = &self.name;
        match self.cleanup_policy.as_deref() {
            Some("compact") => Ok(None),
            Some(policy) => Err(Error::new(
                ErrorKind::Config,
                format!("topic {name} has cleanup.policy={policy}, so a stopped pipeline's checkpoints would expire"),
                format!(
                    "kafka-configs.sh --alter --topic {name} --add-config cleanup.policy=compact; where the policy is \
                     fixed, copy its records to a compacted topic and name that in sink.checkpoint_topic."
                ),
            )),
            None => Ok(Some(Error::new(
                ErrorKind::Blocked,
                format!("the settings of topic {name} may not be read, so it is not known to keep its checkpoints"),
                "Allow DescribeConfigs on it. Its cleanup.policy must be compact.",
            ))),
        }
    }
}

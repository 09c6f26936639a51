//! The seed decides which faults come, in what order, on what and for how long.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// A soak pauses this many times as long between faults, so that most of its readings find the nodes at work.
const SOAK_SPACING: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Fault {
    /// kill -9 of a node, which is back within its lease or after it
    Kill,
    /// SIGSTOP of a node, past its lease
    Freeze,
    /// The leader is killed or frozen
    LeaderLoss,
    /// A zone's nodes, broker and MySQL hosts are killed
    ZoneLoss,
    /// A node's wall clock jumps by days, and back
    ClockJump,
    /// A node's data folder takes no writes
    FullDisk,
    /// A node comes back with an empty data folder
    Wipe,
    /// SIGTERM and a new start for each node in turn
    RollingRestart,
    /// A node is drained, and undrained
    Drain,
    /// A node is killed with a commit under way, which reaches Kafka after its tasks have moved
    ZombieCommit,
    /// A node is cut from everything, or from one other node
    Partition,
    /// A node cannot send, or cannot receive
    OneWayPartition,
    /// A node is cut from the other nodes, but not from MySQL or the sinks
    CutFromCoordinator,
    /// A node's links are delayed
    SlowLinks,
    /// A node's connections fall silent for good
    BlackHole,
    /// A node's connections are closed
    Reset,
    /// Kafka commits, and the node does not hear of it
    LostCommitReply,
    /// A commit reaches Kafka long after the node has tried again
    LateCommit,
    /// A primary is killed, and its replica promoted
    MysqlFailover,
    /// A MySQL host is stopped or killed, and started again
    MysqlRestart,
    /// One transaction changes every row of a shard
    LargeTransaction,
    /// A broker is killed, stopped or frozen
    BrokerLoss,
    /// Kafka answers no node, at times for longer than a transaction may last
    StalledSink,
    /// One shard of the Kinesis stream throttles every record, or all do
    ThrottledStream,
    /// A shard of the Kinesis stream is split, or two are merged
    Reshard,
    /// The object store or the catalog is stalled or down
    LakeOutage,
    /// The object store throttles, fails or denies every request
    StoreErrors,
    /// The catalog answers 404, redirects, throttles or misreports commits
    LyingCatalog,
    /// The catalog commits or the store writes, and the node does not hear of it
    LostLakeReply,
    /// A commit reaches the catalog, or a write the store, long after the node has tried again
    LateLakeWrite,
    /// A pipeline's limits or its sink's settings change
    EditPipeline,
    /// A pipeline is paused, and resumed
    Pause,
    /// A pipeline is deleted, and applied again
    Delete,
    /// A shard leaves the topology and returns, with its hosts in another order and another zone
    EditTopology,
    /// DDL, cascades, truncates, swaps and reloads, on shards that share their ids; alone, it comes with kills
    OrdinaryLife,
}

/// Faults of different lanes overlap, and those of one lane follow each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Nodes,
    Links,
    Servers,
    Edits,
    Life,
    Lake,
}

impl Fault {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no fault is hidden").get_name().into()
    }

    pub fn lane(self) -> Lane {
        use Fault::*;
        match self {
            Kill | Freeze | LeaderLoss | ZoneLoss | ClockJump | FullDisk | Wipe | RollingRestart | Drain
            | ZombieCommit => Lane::Nodes,
            Partition | OneWayPartition | CutFromCoordinator | SlowLinks | BlackHole | Reset | LostCommitReply
            | LateCommit => Lane::Links,
            MysqlFailover | MysqlRestart | LargeTransaction | BrokerLoss | StalledSink | ThrottledStream | Reshard => {
                Lane::Servers
            }
            LakeOutage | StoreErrors | LyingCatalog | LostLakeReply | LateLakeWrite => Lane::Lake,
            EditPipeline | Pause | Delete | EditTopology => Lane::Edits,
            OrdinaryLife => Lane::Life,
        }
    }

    fn seconds(self) -> Range<f64> {
        use Fault::*;
        match self {
            Freeze | CutFromCoordinator | ZoneLoss => 9.0..16.0,
            ZombieCommit => 14.0..18.0,
            BlackHole | Reset | LostCommitReply | LateCommit | LostLakeReply => 1.0..4.0,
            LakeOutage => 1.0..25.0,
            StalledSink => 5.0..40.0,
            _ => 0.2..14.0,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Scenario {
    Mixed,
    Soak,
    Each,
    Operator,
    Postgres,
    Region,
    Only(Fault),
}

impl Scenario {
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        let own = [
            PossibleValue::new("mixed").help("All of the faults below at random, several at once"),
            PossibleValue::new("soak").help("Two hours of mixed faults, in which no resource of a node may grow"),
            PossibleValue::new("each").help("All of them, one at a time"),
            PossibleValue::new("operator")
                .help("Edits, resets, restores, deleted topics and tables, and a lying catalog"),
            PossibleValue::new("postgres").help("Lost nodes, connections and primaries on PostgreSQL"),
            PossibleValue::new("region").help("The sources' region is lost while they feed distant databases"),
        ];
        let faults = Fault::value_variants().iter().filter_map(Fault::to_possible_value);
        PossibleValuesParser::new(own.into_iter().chain(faults)).map(|name| match Fault::from_str(&name, false) {
            Ok(fault) => Self::Only(fault),
            Err(_) if name == "soak" => Self::Soak,
            Err(_) if name == "each" => Self::Each,
            Err(_) if name == "operator" => Self::Operator,
            Err(_) if name == "postgres" => Self::Postgres,
            Err(_) if name == "region" => Self::Region,
            Err(_) => Self::Mixed,
        })
    }

    pub fn name(self) -> String {
        match self {
            Self::Mixed => "mixed".into(),
            Self::Soak => "soak".into(),
            Self::Each => "each".into(),
            Self::Operator => "operator".into(),
            Self::Postgres => "postgres".into(),
            Self::Region => "region".into(),
            Self::Only(fault) => fault.name(),
        }
    }

    pub fn usual_duration(self) -> Duration {
        Duration::from_secs(match self {
            Self::Soak => 7200,
            Self::Each => 3600,
            _ => 120,
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Step {
    /// The pause begins once the lane's last step has healed.
    pub pause: Duration,
    pub fault: Fault,
    pub length: Duration,
    target: usize,
    variant: usize,
}

impl Step {
    pub fn target(&self, count: usize) -> usize {
        self.target % count
    }

    pub fn variant(&self, count: usize) -> usize {
        self.variant % count
    }

    /// This method keeps a step from ending the process of a node that a soak watches.
    fn sparing_watched_nodes(mut self) -> Option<Self> {
        use Fault::*;
        match self.fault {
            RollingRestart => return None,
            // These are the two nodes of the first zone.
            Kill | ZoneLoss | FullDisk | Wipe | ZombieCommit => self.target = [0, 3][self.target(2)],
            // This variant freezes the leader.
            LeaderLoss => self.variant = 1,
            _ => {}
        }
        Some(self)
    }
}

/// Each lane is long enough for `duration`, except that of `each`, which ends after one round.
pub fn lanes(scenario: Scenario, seed: u64, duration: Duration, with_edits: bool) -> Vec<Vec<Step>> {
    if let Scenario::Soak = scenario {
        let mixed = lanes(Scenario::Mixed, seed, duration, with_edits).into_iter();
        let spare = |lane: Vec<Step>| lane.into_iter().filter_map(Step::sparing_watched_nodes);
        let space = |step: Step| Step {
            pause: step.pause * SOAK_SPACING,
            ..step
        };
        return mixed.map(|lane| spare(lane).map(space).collect()).collect();
    }
    let of = |wanted: &[Lane]| -> Vec<Fault> {
        Fault::value_variants()
            .iter()
            .copied()
            .filter(|fault| wanted.contains(&fault.lane()))
            .collect()
    };
    let mut kinds = match scenario {
        Scenario::Mixed => vec![of(&[Lane::Nodes]), of(&[Lane::Links]), of(&[Lane::Servers])],
        Scenario::Each => vec![of(&[Lane::Nodes, Lane::Links, Lane::Servers, Lane::Life, Lane::Lake])],
        Scenario::Soak | Scenario::Operator | Scenario::Postgres | Scenario::Region => {
            unreachable!("these deal their own faults")
        }
        Scenario::Only(Fault::OrdinaryLife) => vec![of(&[Lane::Life]), vec![Fault::Kill]],
        Scenario::Only(fault) => vec![vec![fault]],
    };
    if with_edits && kinds[0][0].lane() != Lane::Edits {
        kinds.push(of(&[Lane::Edits]));
    }
    if matches!(scenario, Scenario::Mixed) {
        kinds.extend([of(&[Lane::Life]), of(&[Lane::Lake])]);
    }
    let mut seeds = StdRng::seed_from_u64(seed);
    let lanes = kinds.into_iter().enumerate().map(|(index, mut faults)| {
        let mut random = StdRng::seed_from_u64(seeds.random());
        let (mut steps, mut time) = (Vec::new(), Duration::ZERO);
        // Dealt like cards, so that even a short run meets many kinds.
        while steps.is_empty() || time < duration && !(index == 0 && matches!(scenario, Scenario::Each)) {
            faults.shuffle(&mut random);
            for &fault in &faults {
                let pause = Duration::from_secs_f64(random.random_range(3.0..14.0));
                let length = Duration::from_secs_f64(random.random_range(fault.seconds()));
                let [target, variant] = random.random::<[u16; 2]>().map(usize::from);
                steps.push(Step {
                    pause,
                    fault,
                    length,
                    target,
                    variant,
                });
                time += pause;
            }
        }
        steps
    });
    lanes.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_of_which_a_shorter_run_is_the_start() {
        let mixed = |seed, seconds| lanes(Scenario::Mixed, seed, Duration::from_secs(seconds), true);
        assert!(
            mixed(1, 600)
                .iter()
                .zip(mixed(1, 60))
                .all(|(long, short)| long.starts_with(&short))
        );
        assert_ne!(mixed(1, 60), mixed(2, 60));
    }

    #[test]
    fn mixed_and_each_hold_every_fault() {
        for scenario in [Scenario::Mixed, Scenario::Each] {
            let lanes = lanes(scenario, 7, Duration::from_secs(1), true);
            assert_eq!(lanes.iter().flatten().count(), Fault::value_variants().len());
            assert!(
                Fault::value_variants()
                    .iter()
                    .all(|fault| lanes.iter().flatten().any(|it| it.fault == *fault))
            );
        }
    }
}

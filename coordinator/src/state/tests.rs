use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};

use super::{fences::*, *};
use crate::{
    Shard, Timing,
    decide::reconcile::Reconciler,
    raft::{decode_state, encode_state},
};

pub const LEASE: Duration = Duration::from_secs(5);

pub fn session(number: u64) -> SessionId {
    SessionId(format!("session-{number}"))
}

pub fn open(state: &mut ClusterState, node: NodeId, session: SessionId) {
    let (address, zone) = (format!("node{node}:1"), format!("zone{}", node % 3));
    let _ = state.apply(
        Command::OpenSession {
            node,
            session,
            address,
            zone,
            lease: LEASE,
        },
        0,
    );
}

fn put(name: &str, shards: usize) -> Command {
    let (definition, shown, fingerprint, warnings) = Default::default();
    let spec = Arc::new(Spec {
        definition,
        shown,
        fingerprint,
        fences: true,
        follows_topology: false,
        keeps_server_state: false,
        affinity: None,
        warnings,
    });
    let shards = (0..shards)
        .map(|shard| (format!("s{shard}"), Shard::default()))
        .collect();
    Command::PutPipeline {
        name: name.to_owned(),
        spec,
        shards: Some(shards),
    }
}

/// This function returns nodes numbered from 1, each in the session of its number, and a pipeline `p` that is not
/// placed yet.
pub fn cluster(nodes: u64, shards: usize) -> ClusterState {
    let mut state = ClusterState::default();
    (1..=nodes).for_each(|node| open(&mut state, node, session(node)));
    state.apply(put("p", shards), 0).unwrap();
    state
}

fn decide(state: &ClusterState) -> Vec<Command> {
    Reconciler::default().decide(state, &BTreeSet::new(), &Timing::default(), Duration::ZERO)
}

pub fn place(state: &mut ClusterState) {
    for command in decide(state) {
        state.apply(command, 0).unwrap();
    }
}

fn releases(state: &ClusterState) -> Command {
    let stopping = state.tasks().iter().filter(|(_, task)| task.assignment.stop);
    let release = |(key, task): (&TaskKey, &Task)| Release {
        task: key.clone(),
        epoch: task.assignment.epoch,
        position: None,
        notices: None,
    };
    Command::Release {
        releases: stopping.map(release).collect(),
    }
}

pub fn release_stopping(state: &mut ClusterState) {
    state.apply(releases(state), 0).unwrap();
}

fn delete(state: &mut ClusterState, pipeline: &str) {
    state
        .apply(
            Command::DeletePipeline {
                pipeline: pipeline.to_owned(),
            },
            0,
        )
        .unwrap();
    release_stopping(state);
}

#[test]
fn unfenced_sessions_outlive_their_pipeline_within_a_bound() {
    let mut state = cluster(1, 1);
    place(&mut state);
    delete(&mut state, "p");
    open(&mut state, 1, session(2));
    state.apply(put("p", 1), 0).unwrap();
    assert_eq!(state.unfenced("p"), [session(1)]);

    delete(&mut state, "p");
    for other in (0..MAX_DELETED_PIPELINES).map(|number| format!("other{number}")) {
        assert_eq!(state.unfenced("p").len(), 1);
        state.apply(put(&other, 1), 0).unwrap();
        place(&mut state);
        delete(&mut state, &other);
    }
    assert_eq!(state.unfenced("p"), []);
}

#[test]
fn a_list_that_nobody_fences_stops_growing() {
    let mut state = cluster(1, 1);
    place(&mut state);
    (2..2000).for_each(|number| open(&mut state, 1, session(number)));
    assert_eq!(
        (state.unfenced("p").len(), state.unfenced("p").last()),
        (MAX_UNFENCED, Some(&session(1998)))
    );
}

#[test]
fn a_state_of_a_newer_format_is_refused() {
    let error = decode_state(br#"{"format": 2, "state": "anything"}"#, 1).err().unwrap();
    assert!(error.to_string().contains("upgrade"), "{error}");
}

#[test]
fn each_command_of_every_format_is_read_and_written_as_it_was() {
    let formats = [
        include_str!("format-1-commands.jsonl"),
        include_str!("format-2-commands.jsonl"),
    ];
    for line in formats.into_iter().flat_map(str::lines) {
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Command>(line).unwrap()).unwrap(),
            line
        );
    }
}

#[test]
fn a_request_to_accept_lasts_only_as_long_as_the_state_that_it_names() {
    let (mut state, key) = (cluster(1, 1), TaskKey::new("p", "s0"));
    place(&mut state);
    let epoch = state.tasks()[&key].assignment.epoch;
    let mut pending_after = |command| {
        state.apply(command, 0).unwrap();
        state.tasks()[&key].assignment.accepts.len()
    };
    let record = |epoch, since: &str| {
        let (table, state, since) = ("d.t".into(), "diverged".into(), Some(since.into()));
        let tables = vec![tailrace_proto::TableState {
            table,
            state,
            since,
            ..Default::default()
        }];
        let notices = Notices {
            tables,
            table_counts: [("diverged".into(), 1)].into(),
            warnings: Vec::new(),
        };
        Command::RecordNotices {
            tasks: vec![(key.clone(), epoch, notices)],
        }
    };
    let accept = Command::Accept {
        tasks: vec![(key.clone(), "1@monday".into())],
        table: "d.t".into(),
    };

    assert_eq!(pending_after(accept.clone()), 1);
    assert_eq!(pending_after(record(epoch, "monday")), 1);
    assert_eq!(
        pending_after(record(epoch - 1, "tuesday")),
        1,
        "a former owner is not heard"
    );
    assert_eq!(pending_after(record(epoch, "tuesday")), 0);
    assert_eq!(pending_after(accept), 1);
    let reset = crate::Reset {
        id: "r".into(),
        position: "7".into(),
        ..Default::default()
    };
    assert_eq!(
        pending_after(Command::Reset {
            task: key.clone(),
            reset
        }),
        0
    );
}

#[derive(Clone, Debug)]
enum Event {
    Open(NodeId),
    End(NodeId),
    Leave(NodeId),
    Drain(NodeId, bool),
    Put(usize, usize),
    Pause(usize, bool),
    Delete(usize),
    /// The leader decides, or the owners release; the commands wait, and go stale.
    Decide,
    Release,
    /// This event applies a waiting command, which stays to be applied again.
    Commit(usize),
}

fn event() -> impl Strategy<Value = Event> {
    let (node, pipeline) = (1..5u64, 0..2usize);
    prop_oneof![
        3 => node.clone().prop_map(Event::Open),
        1 => node.clone().prop_map(Event::End),
        1 => node.clone().prop_map(Event::Leave),
        1 => (node, any::<bool>()).prop_map(|(node, drained)| Event::Drain(node, drained)),
        2 => (pipeline.clone(), 0..8usize).prop_map(|(pipeline, shards)| Event::Put(pipeline, shards)),
        1 => (pipeline.clone(), any::<bool>()).prop_map(|(pipeline, paused)| Event::Pause(pipeline, paused)),
        1 => pipeline.prop_map(Event::Delete),
        5 => Just(Event::Decide),
        3 => Just(Event::Release),
        9 => (0..3usize).prop_map(Event::Commit),
    ]
}

/// This function plays the event, and says whether it was a release.
fn play(state: &mut ClusterState, waiting: &mut Vec<Command>, step: u64, event: Event) -> bool {
    let current = |node| {
        state
            .session_of(node)
            .map_or(session(u64::MAX), |session| session.id.clone())
    };
    let command = match event {
        Event::Open(node) => {
            open(state, node, session(step));
            None
        }
        Event::End(node) => Some(Command::EndSession {
            node,
            session: current(node),
            lost: true,
        }),
        Event::Leave(node) => Some(Command::Leave {
            node,
            session: current(node),
        }),
        Event::Drain(node, drained) => Some(Command::SetDrained { node, drained }),
        Event::Put(pipeline, shards) => Some(put(&pipeline.to_string(), shards)),
        Event::Pause(pipeline, paused) => Some(Command::SetPaused {
            pipeline: pipeline.to_string(),
            paused,
        }),
        Event::Delete(pipeline) => Some(Command::DeletePipeline {
            pipeline: pipeline.to_string(),
        }),
        Event::Decide | Event::Release => {
            waiting.extend(if matches!(event, Event::Decide) {
                decide(state)
            } else {
                vec![releases(state)]
            });
            None
        }
        Event::Commit(age) => waiting.iter().rev().nth(age).cloned(),
    };
    let is_release = matches!(command, Some(Command::Release { .. }));
    let _ = command.map(|command| state.apply(command, 0));
    is_release
}

fn check_step(before: &ClusterState, after: &ClusterState, is_release: bool) {
    for (key, task) in before.tasks() {
        let Some(owner) = task.owner else { continue };
        let session = &before.session_of(owner).expect("an owner has a session").id;
        if after.owns(session, key, task.assignment.epoch) {
            assert!(
                after.tasks[key].assignment.stop >= task.assignment.stop,
                "a stop was withdrawn"
            );
        } else if after.is_live(owner, session) {
            assert!(
                is_release && task.assignment.stop,
                "{key} was taken from a live session"
            );
        } else {
            assert!(
                after.unfenced(&key.pipeline).contains(session),
                "{session} is not listed for fencing"
            );
        }
    }
    for (key, task) in after.tasks() {
        let Some(owner) = task.owner else { continue };
        let is_kept = before.owns(&after.session_of(owner).unwrap().id, key, task.assignment.epoch);
        assert!(
            is_kept || task.assignment.epoch > before.last_epoch,
            "{key} has a new owner and an old epoch"
        );
    }
    let reloaded = decode_state(&encode_state(after).unwrap(), after.format()).unwrap();
    for &node in after.nodes().keys() {
        assert!(after.tasks_on(node).eq(reloaded.tasks_on(node)), "the index is wrong");
        let is_unchanged = after.tasks_on(node).eq(before.tasks_on(node));
        assert!(
            is_unchanged || after.revision_for(node) != before.revision_for(node),
            "node {node} is not told"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_keeps_one_owner_and_then_settles_evenly(events in prop::collection::vec(event(), 0..120)) {
        let (mut state, mut waiting) = (ClusterState::default(), Vec::new());
        for (step, event) in events.into_iter().enumerate() {
            let before = state.clone();
            let is_release = play(&mut state, &mut waiting, step as u64, event);
            check_step(&before, &state, is_release);
        }

        open(&mut state, 9, session(999));
        for _ in 0..3 {
            place(&mut state);
            release_stopping(&mut state);
        }
        prop_assert!(decide(&state).is_empty());
        prop_assert!(state.pipelines().values().all(|pipeline| !pipeline.deleting));
        for (key, task) in state.tasks() {
            prop_assert_eq!(task.owner.is_some_and(|owner| state.nodes[&owner].takes_tasks()), state.should_run(key, task));
        }
        let takers = state.nodes().iter().filter(|(_, node)| node.takes_tasks());
        let counts: BTreeSet<_> = takers.map(|(id, _)| state.task_count_on(*id)).collect();
        prop_assert!(counts.last().unwrap() - counts.first().unwrap() <= 1);
    }
}

#[test]
fn a_plan_is_taken_once_and_only_from_an_owner_that_goes_on_from_its_checkpoint() {
    let (mut state, key) = (cluster(1, 1), TaskKey::new("p", "s0"));
    state
        .apply(
            Command::Assign {
                tasks: vec![(key.clone(), 1)],
            },
            0,
        )
        .unwrap();
    let epoch = state.tasks()[&key].assignment.epoch;
    let mut submit = |epoch, from: Option<&str>, to: &str| {
        let advances = vec![Advance {
            shard: "s0".into(),
            epoch,
            from: from.map(Into::into),
            to: to.into(),
        }];
        state.apply(
            Command::SubmitPlan {
                pipeline: "p".into(),
                advances,
                plan: Some(("series".into(), to.into())),
            },
            0,
        )
    };
    assert_eq!(
        [submit(epoch, None, "a"), submit(epoch, None, "a")],
        [Ok(true), Ok(false)]
    );
    assert!(submit(epoch, None, "b").is_err() && submit(epoch - 1, Some("a"), "b").is_err());
    assert_eq!(submit(epoch, Some("a"), "b"), Ok(true));

    let created = state.pipelines()["p"].created;
    for (created, applied) in [(created + 1, 0), (created, 1)] {
        state
            .apply(
                Command::DropPlans {
                    pipeline: "p".into(),
                    created,
                    through: 1,
                },
                0,
            )
            .unwrap();
        assert_eq!(
            (
                state.pipelines()["p"].plans.applied(),
                state.pipelines()["p"].plans.last
            ),
            (applied, 2)
        );
    }
}

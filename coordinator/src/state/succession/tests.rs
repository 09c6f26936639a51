use super::*;
use crate::{
    CheckpointRecord,
    raft::{decode_state, encode_state},
    state::{
        Command, CommandError,
        tests::{cluster, place},
    },
    version::SUCCESSION_FORMAT,
};

/// Each entry is a name, the shards that it replaces, and its condition.
type Listing<'a> = [(&'a str, &'a str, &'a str)];

const HALVES: &Listing = &[("a", "s0", "even"), ("b", "s0", "odd"), ("s1", "", "")];

fn running() -> ClusterState {
    let mut state = cluster(1, 2);
    state.raise_format(SUCCESSION_FORMAT);
    place(&mut state);
    state
}

fn list(state: &mut ClusterState, listing: &Listing) -> Result<(), String> {
    let shard = |&(name, replaces, condition): &(&str, &str, &str)| {
        let condition = Some(condition).filter(|it| !it.is_empty());
        let shard = Shard {
            replaces: replaces.split_whitespace().map(String::from).collect(),
            filter: condition.map(|it| ("*.*".into(), it.into())).into_iter().collect(),
            ..Shard::default()
        };
        (name.to_owned(), shard)
    };
    let put = Command::PutPipeline {
        name: "p".into(),
        spec: state.pipelines()["p"].spec.clone(),
        shards: Some(listing.iter().map(shard).collect()),
    };
    state.apply(put, 0).map_err(|error: CommandError| error.to_string())?;
    place(state);
    Ok(())
}

fn told(state: &ClusterState, shard: &str) -> Succession {
    state.tasks()[&TaskKey::new("p", shard)].assignment.succession.clone()
}

fn report(state: &mut ClusterState, shard: &str, step: HandoverStep) {
    let key = TaskKey::new("p", shard);
    let record = CheckpointRecord {
        sink: "sink".into(),
        handover: Some(step),
        ..CheckpointRecord::default()
    };
    let tasks = vec![(key.clone(), state.tasks()[&key].assignment.epoch, record)];
    state.apply(Command::RecordProgress { tasks }, 0).unwrap();
}

fn give(state: &mut ClusterState, shard: &str) {
    let (generation, checkpoint) = (told(state, shard).generation, Some(format!("end of {shard}")));
    report(state, shard, HandoverStep::Gave { generation, checkpoint });
}

fn take(state: &mut ClusterState, shard: &str) {
    let generation = told(state, shard).generation;
    report(state, shard, HandoverStep::Took { generation });
}

fn split() -> ClusterState {
    let mut state = running();
    list(&mut state, HALVES).unwrap();
    give(&mut state, "s0");
    state.unassign(&TaskKey::new("p", "s0"));
    ["a", "b"].into_iter().for_each(|half| take(&mut state, half));
    state
}

#[test]
fn successors_wait_until_the_predecessor_has_given_its_checkpoint() {
    let mut state = running();
    list(&mut state, HALVES).unwrap();
    assert!(told(&state, "s0").hands_over && !state.shards_of("p").contains_key("s0"));
    assert_eq!(Vec::from_iter(told(&state, "a").awaited()), ["s0"]);
    assert_eq!(told(&state, "s1"), Succession::default());

    give(&mut state, "s0");
    let given = Handover::Given(Some("end of s0".into()));
    assert_eq!(told(&state, "b").predecessors["s0"].handover, given);
    assert!(state.tasks()[&TaskKey::new("p", "s0")].retired);
    assert_eq!(state.pipelines()["p"].shard_count, 3);
    assert_ne!(told(&state, "a").index, told(&state, "b").index);
}

#[test]
fn a_key_space_outlasts_further_splits_a_snapshot_and_the_removal_of_replaces() {
    let mut state = split();
    let quarters = [("a1", "a", "0"), ("a2", "a", "2"), ("b", "", "odd"), ("s1", "", "")];
    list(&mut state, &quarters).unwrap();
    let state = decode_state(&encode_state(&state).unwrap(), SUCCESSION_FORMAT).unwrap();
    assert_eq!(state.heirs_of("p", "s0"), ["a", "a1", "a2", "b"]);
    assert!(state.heirs_of("p", "s1").is_empty());
}

#[test]
fn a_shard_that_stays_gets_its_filter_only_once_it_has_handed_over() {
    let mut state = running();
    let halves = [("s0", "", "even"), ("b", "s0", "odd")];
    list(&mut state, &halves).unwrap();
    let stale = told(&state, "s0");
    assert!(stale.hands_over && stale.filter.is_empty());

    list(&mut state, &[("s0", "", "")]).unwrap();
    assert!(!told(&state, "s0").hands_over && !told(&state, "s0").is_taking_over());
    list(&mut state, &halves).unwrap();
    let (generation, checkpoint) = (stale.generation, None);
    report(&mut state, "s0", HandoverStep::Gave { generation, checkpoint });
    assert!(
        told(&state, "s0").hands_over,
        "an earlier request's answer does not count"
    );

    give(&mut state, "s0");
    let narrowed = told(&state, "s0");
    assert!(!narrowed.hands_over && !narrowed.filter.is_empty() && narrowed.generation > stale.generation);
    list(&mut state, &halves).unwrap();
    assert_eq!(told(&state, "s0"), narrowed);
}

#[test]
fn a_shard_that_has_left_the_list_gets_a_task_again_to_hand_over() {
    let mut state = running();
    take(&mut state, "s0");
    list(&mut state, &[("s1", "", "")]).unwrap();
    state.unassign(&TaskKey::new("p", "s0"));
    list(&mut state, &[("b", "s0", "1"), ("c", "s0", "3"), ("s1", "", "")]).unwrap();
    give(&mut state, "s0");
    list(&mut state, &[HALVES[0], ("b", "s0", "1"), ("c", "s0", "3")]).unwrap();
    assert_eq!(
        told(&state, "a").awaited().count(),
        0,
        "a late successor gets the same checkpoint"
    );
}

#[test]
fn a_list_that_could_lose_or_repeat_changes_is_refused_and_changes_nothing() {
    let (a, b) = (HALVES[0], HALVES[1]);
    let cases: [(bool, &Listing, &str); 11] = [
        (false, &[a], "no shard takes the rest"),
        (true, &[("m", "a b", "even")], "no shard takes the rest"),
        (false, &[("s0", "", ""), b], "still listed with the same rows"),
        (false, &[("s0", "", "even")], "none replaces it"),
        (false, &[("a", "s9", "even")], "has never had"),
        (false, &[("a", "s0", ""), b], "both send the same rows"),
        (false, &[("a", "s0", "odd"), b], "both send the same rows"),
        (false, &[("m", "s0 s1", "low")], "once for each key space"),
        (true, &[("s0", "", "")], "has been replaced"),
        (true, &[a, ("b", "s0", "other")], "none replaces it"),
        (true, &[a, ("c", "s0", "odd")], "have it replace b"),
    ];
    for (is_split, listing, why) in cases {
        let mut state = if is_split { split() } else { running() };
        let before = state.tasks().clone();
        let refusal = list(&mut state, listing).unwrap_err();
        assert!(refusal.contains(why), "{listing:?}: {refusal}");
        assert_eq!(*state.tasks(), before);
    }
}

#[test]
fn a_predecessor_is_told_its_successors_filters_and_each_of_those_the_others() {
    let mut state = running();
    list(&mut state, HALVES).unwrap();
    let (old, a, b) = (told(&state, "s0"), told(&state, "a"), told(&state, "b"));
    assert_eq!(Vec::from_iter(old.successor_filters.values()), [&a.filter, &b.filter]);
    assert_eq!(a.other_filters, [b.filter]);
    assert!(!a.has_other_key_spaces);
    let refusal = list(&mut state, &HALVES[1..]).unwrap_err();
    assert!(refusal.contains("no shard takes the rest"), "{refusal}");
}

#[test]
fn shards_that_merge_key_spaces_each_have_a_where_and_expect_the_other_s_rows() {
    let mut state = running();
    list(&mut state, &[("s0", "s0 s1", "low"), ("s1", "s0 s1", "high")]).unwrap();
    let merged = told(&state, "s0");
    assert!(merged.has_other_key_spaces && merged.other_filters.is_empty());
}

//! Faults of MySQL, Kafka and Kinesis. None is a reason for a task to move.

use std::thread::sleep;

use testbed::{Kafka, MySql};

use crate::network::{Effect, Party};
use crate::schedule::Step;
use crate::stage::{SHARDS, Stage, ZONES};

pub fn mysql_failover(stage: &Stage, step: &Step) -> String {
    let mut shard = stage.shards[step.target(SHARDS.len())].lock();
    let primary = shard.primary;
    shard.lose(primary, &stage.load.lock(), || sleep(step.length / 2));
    sleep(step.length / 2);
    shard.start_again(primary);
    SHARDS[shard.index].into()
}

pub fn mysql_restart(stage: &Stage, step: &Step) -> String {
    let (mut shard, host) = (stage.shards[step.target(SHARDS.len())].lock(), step.variant(2));
    let (end, ended): (fn(&mut MySql), _) = if step.variant(3) == 0 {
        (MySql::stop, "stopped")
    } else {
        (MySql::kill, "killed")
    };
    end(&mut shard.hosts[host]);
    sleep(step.length);
    shard.start_again(host);
    format!(
        "the {} of {} is {ended}",
        if host == shard.primary { "primary" } else { "replica" },
        SHARDS[shard.index]
    )
}

pub fn large_transaction(stage: &Stage, step: &Step) -> String {
    let shard = stage.shards[step.target(SHARDS.len())].lock();
    stage.load.lock().update_all(shard.index);
    SHARDS[shard.index].into()
}

pub fn ordinary_life(stage: &Stage, step: &Step) -> String {
    let life = stage.life.as_ref().expect("the schedule has asked for it");
    stage.with_primaries(|primaries| life.play(primaries, 3 + step.variant(5)).join(", "))
}

pub fn broker_loss(stage: &Stage, step: &Step) -> String {
    let (mut brokers, index) = (stage.brokers.lock(), step.target(3));
    type Action = fn(&mut Kafka);
    let (harm, mend, harmed): (Action, Action, _) = match step.variant(3) {
        0 => (Kafka::kill, Kafka::start_again, "killed"),
        1 => (Kafka::stop, Kafka::start_again, "stopped"),
        _ => (Kafka::freeze, Kafka::thaw, "frozen"),
    };
    harm(&mut brokers[index]);
    sleep(step.length);
    mend(&mut brokers[index]);
    format!("broker {index} is {harmed}")
}

pub fn stalled_sink(stage: &Stage, step: &Step) -> String {
    if step.variant(2) == 0 {
        let routes = (0..ZONES.len()).map(|node| (Party::Node(node), Party::Broker));
        let _rule = stage.network.impose(Effect::Hold, routes.collect());
        sleep(step.length);
        return "nothing reaches Kafka".into();
    }
    let mut brokers = stage.brokers.lock();
    brokers.iter_mut().for_each(Kafka::freeze);
    sleep(step.length);
    brokers.iter_mut().for_each(Kafka::thaw);
    "every broker is frozen".into()
}

pub fn throttled_stream(stage: &Stage, step: &Step) -> String {
    let stream = stage.stream.lock();
    let mut shards = stream.open_shards();
    if step.variant(2) == 0 {
        shards = vec![shards.swap_remove(step.target(shards.len()))];
    }
    stream.gate.set(|conditions| conditions.blocked = shards.clone());
    sleep(step.length);
    stream.gate.set(|conditions| conditions.blocked.clear());
    shards.join(", ")
}

pub fn reshard(stage: &Stage, step: &Step) -> String {
    let stream = stage.stream.lock();
    match stream.open_shards().len() {
        count @ ..3 => stream.split(step.target(count)),
        count => stream.merge(step.target(count - 1)),
    }
    format!("to {} shards", stream.open_shards().len())
}

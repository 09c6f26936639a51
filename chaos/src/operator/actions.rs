//! Each action happens under load, takes its choices from the seed, and says what it did.

use std::thread::sleep;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use testbed::lake::Lie;
use testbed::{Kafka, machine};

use super::site::{SHARDS, Site, TABLES};

pub type Action = fn(&mut Site, &mut StdRng) -> String;

pub const ACTIONS: [Action; 16] = [
    edit_settings,
    mask_a_column,
    change_the_keys,
    leave_a_table_out,
    pause,
    copy_while_paused,
    copy_a_table,
    reset_to_latest,
    reset_to_earlier,
    delete_and_apply,
    restore_a_backup,
    kill_a_node,
    delete_a_topic,
    drop_a_table,
    delete_the_checkpoints,
    let_the_catalog_lie,
];

/// This function lets the load write for some seconds.
fn wait_a_while(random: &mut StdRng) {
    sleep(Duration::from_secs_f64(random.random_range(1.0..6.0)));
}

fn any<T: Copy>(choices: &[T], random: &mut StdRng) -> T {
    choices[random.random_range(0..choices.len())]
}

fn any_pipeline(site: &Site, random: &mut StdRng) -> (usize, String) {
    let index = random.random_range(0..site.pipelines.len());
    (index, site.name(index))
}

fn edit_settings(site: &mut Site, random: &mut StdRng) -> String {
    let (index, name) = any_pipeline(site, random);
    let interval = format!("{}ms", random.random_range(500..2000));
    site.edit(
        index,
        "limits.each_shard",
        "rows_per_second",
        random.random_range(1000..5000),
    );
    wait_a_while(random);
    site.edit(index, "sink", "commit_interval", &*interval);
    format!("{name} gets a new limit, and commits every {interval}")
}

fn mask_a_column(site: &mut Site, random: &mut StdRng) -> String {
    let ((index, name), column) = (any_pipeline(site, random), site.qualified("quiet.note"));
    let masking = site.pipelines[index]
        .0
        .clone()
        .with(&format!("[[format.mask]]\ncolumns = ['{column}']\nlength = 3"));
    site.insist(&["apply", &masking.file()]);
    wait_a_while(random);
    site.apply(index);
    format!("{name} masks {column} for a while")
}

fn change_the_keys(site: &mut Site, random: &mut StdRng) -> String {
    site.edit(0, "format", "shard_key_field", "origin");
    wait_a_while(random);
    site.edit(0, "format", "shard_key_field", "__shard");
    format!("{} has other keys for a while", site.name(0))
}

fn leave_a_table_out(site: &mut Site, random: &mut StdRng) -> String {
    let ((index, name), table) = (any_pipeline(site, random), site.qualified(any(&TABLES, random)));
    site.edit(index, "source", "exclude_tables", [&*table]);
    wait_a_while(random);
    site.edit(index, "source", "exclude_tables", Vec::<String>::new());
    format!("{name} leaves {table} out for a while")
}

/// The pipeline has unread changes when `meanwhile` is done.
fn while_paused(site: &mut Site, name: &str, random: &mut StdRng, meanwhile: impl FnOnce(&mut Site)) {
    site.insist(&["pause", name, "--no-wait"]);
    wait_a_while(random);
    meanwhile(site);
    site.insist(&["resume", name]);
}

fn pause(site: &mut Site, random: &mut StdRng) -> String {
    let (_, name) = any_pipeline(site, random);
    while_paused(site, &name, random, |_| {});
    format!("{name} is paused and resumed")
}

fn copy_while_paused(site: &mut Site, random: &mut StdRng) -> String {
    let ((index, name), limit) = (any_pipeline(site, random), random.random_range(1000..5000));
    while_paused(site, &name, random, |site| {
        site.insist(&["copy", &name]);
        site.edit(index, "limits.each_shard", "rows_per_second", limit);
    });
    format!("{name} is paused, told to copy, edited and resumed")
}

fn copy_a_table(site: &mut Site, random: &mut StdRng) -> String {
    let ((_, name), table) = (any_pipeline(site, random), site.qualified(any(&TABLES, random)));
    site.insist(&["copy", &name, &table]);
    wait_a_while(random);
    format!("{name} copies {table}")
}

fn reset_to_latest(site: &mut Site, random: &mut StdRng) -> String {
    let ((_, name), shard) = (any_pipeline(site, random), any(&SHARDS, random));
    while_paused(site, &name, random, |site| {
        site.insist(&["position", &name, "--shard", shard, "--reset", "latest"])
    });
    format!("{name}/{shard} is reset past its unread changes")
}

fn reset_to_earlier(site: &mut Site, random: &mut StdRng) -> String {
    let ((_, name), shard) = (any_pipeline(site, random), random.random_range(0..SHARDS.len()));
    let earlier = site.shards[shard].executed();
    wait_a_while(random);
    site.insist(&["position", &name, "--shard", SHARDS[shard], "--reset", &earlier]);
    format!("{name}/{} is reset to some seconds ago", SHARDS[shard])
}

fn delete_and_apply(site: &mut Site, random: &mut StdRng) -> String {
    let (index, name) = any_pipeline(site, random);
    site.delete(&name);
    wait_a_while(random);
    site.apply(index);
    format!("{name} is deleted and applied again")
}

fn restore_a_backup(site: &mut Site, random: &mut StdRng) -> String {
    let backup = machine::scratch("backup").join("cluster.json").display().to_string();
    site.insist(&["backup", &backup]);
    // What happens between the backup and the loss is what a restore may get wrong.
    let meanwhile = any::<Action>(&[pause, copy_a_table, reset_to_latest], random)(site, random);
    wait_a_while(random);
    site.restore(&backup);
    format!("a backup is taken, {meanwhile}, and the cluster is lost and restored")
}

fn kill_a_node(site: &mut Site, random: &mut StdRng) -> String {
    let index = random.random_range(0..site.cluster.nodes.len());
    site.cluster.nodes[index].kill();
    wait_a_while(random);
    site.cluster.nodes[index].start_again();
    format!("node {index} is killed")
}

fn delete_a_topic(site: &mut Site, random: &mut StdRng) -> String {
    delete_from(site, 0, random)
}

fn drop_a_table(site: &mut Site, random: &mut StdRng) -> String {
    delete_from(site, any(&[1, 2], random), random)
}

fn delete_from(site: &Site, index: usize, random: &mut StdRng) -> String {
    let ((pipeline, sink), table) = (&site.pipelines[index], any(&TABLES, random));
    let outcome = if sink.delete(pipeline, table) {
        "is deleted"
    } else {
        "is still missing"
    };
    wait_a_while(random);
    format!("table {table} {outcome} in the sink of {}", pipeline.name())
}

fn delete_the_checkpoints(site: &mut Site, random: &mut StdRng) -> String {
    let topic = site.pipelines[0].0.checkpoint_topic();
    site.has_lost_checkpoints |= Kafka::shared().start_deleting_topic(&topic);
    wait_a_while(random);
    format!("topic {topic} is deleted")
}

fn let_the_catalog_lie(site: &mut Site, random: &mut StdRng) -> String {
    let told = [(); 3].map(|()| {
        let lie = any(&Lie::OF_REST, random);
        site.proxy.lie(lie);
        wait_a_while(random);
        format!("{lie:?} {} times", site.proxy.lies_told())
    });
    site.proxy.tell_the_truth();
    format!("the catalog answers {}", told.join(", then "))
}

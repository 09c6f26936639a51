use std::sync::Arc;

use tailrace_proto::{Bottleneck, CopyProgress, Flow, TableState, Task, Warning};

use super::{Page, Query, text, view::View};
use crate::flow::Sample;

/// This function returns a cluster whose tasks are all running and caught up.
fn fleet(pipelines: usize, shards: usize) -> Vec<Task> {
    let task = |index: usize| Task {
        pipeline: format!("p{:05}", index / shards),
        shard: format!("s{:05}", index % shards),
        state: "running".into(),
        lag_seconds: Some(0.1),
        ..Task::default()
    };
    (0..pipelines * shards).map(task).collect()
}

fn draw(tasks: Vec<Task>, query: Query, history: Vec<Sample>) -> String {
    let view = Ok(Arc::new(View {
        tasks,
        ..View::default()
    }));
    Page {
        node: String::new(),
        query,
        view,
        history,
    }
    .draw()
    .into_string()
}

fn section<'a>(page: &'a str, id: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!("<section id=\"{id}\"")).unwrap();
    rest.split_once("</section>").unwrap().0
}

#[test]
fn one_late_task_stands_out_on_a_small_page_whatever_the_fleets_shape() {
    for (pipelines, shards) in [(1, 10_000), (10, 1000), (10_000, 1), (100, 1000)] {
        let mut tasks = fleet(pipelines, shards);
        tasks[9876].lag_seconds = Some(700.0);
        let name = format!("{}/{}", tasks[9876].pipeline, tasks[9876].shard);
        let page = draw(tasks, Query::default(), Vec::new());

        let map = section(&page, "map");
        assert!(map.contains(&format!(
            "<title>{name}: running, lag 11 min 40 s</title><path class=\"long\""
        )));
        let cells = map.matches("h0").count();
        assert!(
            cells == pipelines * shards || (pipelines * shards > 12_000 && cells > 10_000),
            "{cells} cells"
        );
        assert!(
            page.len() < 250_000 && page.matches('<').count() < 5000,
            "{} bytes",
            page.len()
        );
    }
}

#[test]
fn problems_that_are_alike_are_shown_once_and_failures_first() {
    let mut tasks = fleet(1, 100);
    for task in &mut tasks[..50] {
        task.state = "retrying".into();
        task.problem = Some("no host answers".into());
    }
    (tasks[70].state, tasks[70].problem) = ("failed".into(), Some("the binlog of `t` is purged".into()));
    tasks[70].fix = Some("Run `tailrace copy p`.".into());
    let page = draw(tasks, Query::default(), Vec::new());

    let problems = section(&page, "problems");
    assert_eq!(problems.matches("no host answers").count(), 1);
    assert!(problems.contains("49 more") && problems.contains("Run <code>tailrace copy p</code>."));
    assert!(problems.find("of `t` is purged").unwrap() < problems.find("no host answers").unwrap());
}

#[test]
fn a_diverged_table_comes_before_thousands_of_others_and_its_name_stays_text() {
    let mut tasks = fleet(1, 1000);
    let table = |table: String, state: &str| TableState {
        table,
        state: state.into(),
        ..TableState::default()
    };
    for task in &mut tasks {
        task.tables = (0..5)
            .map(|n| table(format!("a.{}_{n}", task.shard), "copying"))
            .collect();
        task.table_counts.insert("copying".into(), 2000);
    }
    let fix = Some("Run `tailrace copy p z.<script>`.".into());
    tasks[700].tables.insert(
        0,
        TableState {
            fix,
            ..table("z.<script>".into(), "diverged")
        },
    );
    tasks[700].table_counts.insert("diverged".into(), 1);
    tasks[700].warnings = ["one <b>", "two"]
        .map(|cause| Warning {
            cause: cause.into(),
            ..Default::default()
        })
        .into();
    let page = draw(tasks, Query::of_pipeline("p00000"), Vec::new());

    let tables = section(&page, "tables");
    assert!(
        tables.contains("1 diverged, 2,000,000 copying") && tables.contains("1,999,981 more"),
        "{tables}"
    );
    assert!(tables.find("z.&lt;script&gt;").unwrap() < tables.find("a.s00000_0").unwrap() && !page.contains("<script"));
    assert!(
        ["one &lt;b&gt;", "two"]
            .iter()
            .all(|warning| section(&page, "problems").contains(warning))
    );
}

#[test]
fn what_holds_a_pipeline_back_is_shown_unless_it_is_the_source() {
    let mut view = View {
        tasks: fleet(2, 1),
        ..View::default()
    };
    let limit = |kind: &str| Bottleneck {
        kind: kind.into(),
        cause: format!("it is {kind}"),
        fix: "Split.".into(),
    };
    view.status.bottlenecks.extend([
        ("p00000".into(), limit("source")),
        ("p00001".into(), limit("hot_shard")),
    ]);
    let page = Page {
        node: String::new(),
        query: Query::default(),
        view: Ok(view.into()),
        history: Vec::new(),
    };
    let page = page.draw().into_string();
    assert!(section(&page, "problems").contains("p00001: it is hot_shard. Split.") && !page.contains("it is source"));
}

#[test]
fn a_copy_is_summed_over_its_shards_even_past_their_estimates() {
    let mut tasks = fleet(1, 3);
    let copy = |rows_done, rows_estimated, left| {
        Some(CopyProgress {
            tables_done: 1,
            tables: 2,
            rows_done,
            rows_estimated,
            seconds_left: Some(left),
        })
    };
    (tasks[0].copy, tasks[1].copy) = (copy(100, 700, 90), copy(300, 0, 0));
    let page = draw(tasks, Query::default(), Vec::new());
    for phrase in [
        "40%",
        "400 of about 1,000 rows",
        "2 of 4 tables on 2 shards",
        "1 min 30 s left",
    ] {
        assert!(section(&page, "copies").contains(phrase), "{phrase}");
    }
}

#[test]
fn a_chart_is_drawn_to_its_scale_and_has_a_gap_where_no_leader_was_heard() {
    let sample = |(seconds_ago, rate)| Sample {
        seconds_ago,
        flow: Flow {
            rows_per_second: rate,
            ..Flow::default()
        },
    };
    let page = draw(
        Vec::new(),
        Query::default(),
        [(60, 0.0), (55, 100.0), (0, 150.0)].map(sample).to_vec(),
    );
    let chart = section(&page, "throughput");
    assert!(chart.contains("<span>200</span><span>100</span><span>0</span>") && chart.contains("2 min ago"));
    assert!(chart.contains(r#"d="M60 100.0L65 50.0h0M120 25.0h0""#), "{chart}");
}

#[test]
fn a_search_finds_tasks_by_name_or_host() {
    let found = |find: &str| {
        let mut tasks = fleet(2, 2);
        tasks[3].host = Some("db7:3306".into());
        tasks
            .iter()
            .filter(|task| {
                Query {
                    find: find.into(),
                    ..Query::default()
                }
                .selects(task)
            })
            .count()
    };
    assert_eq!(
        ["s00001", " p00001/s00000 ", "db7", "other", ""].map(found),
        [2, 1, 1, 0, 4]
    );
}

#[test]
fn figures_are_rounded_for_reading() {
    assert_eq!(
        [0.0, 9999.0, 12_400.0, 999_999.0, 2.5e9].map(text::rounded),
        ["0", "9,999", "12k", "1.0M", "2.5G"]
    );
    let durations = [0.0, 0.042, 1.0, 2.54, 600.0, 3725.0, 90_000.0].map(text::duration);
    assert_eq!(
        durations,
        ["0 s", "42 ms", "1 s", "2.5 s", "10 min", "1 h 2 min", "1 d 1 h"]
    );
}

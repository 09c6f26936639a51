# For `promtool test rules`: each alert fires when it should, and not before.
rule_files: [../../../docker/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy cluster is quiet, through a change of leader and with a task that has no lag yet
    interval: 1m
    input_series:
      - {series: 'up{job="tailrace", instance="a"}', values: 1x900}
      - {series: 'up{job="tailrace", instance="b"}', values: 1x900}
      - {series: 'up{job="other", instance="c"}', values: 0x900}
      - {series: 'tailrace_lease_held{job="tailrace", instance="a"}', values: 1x900}
      - {series: 'tailrace_lease_held{job="tailrace", instance="b"}', values: 1x900}
      - {series: 'tailrace_tasks_intended{job="tailrace", instance="a", pipeline="p"}', values: 2x10 0x889}
      - {series: 'tailrace_tasks_running{job="tailrace", instance="a", pipeline="p"}', values: 2x10 0x889}
      - {series: 'tailrace_tasks_intended{job="tailrace", instance="b", pipeline="p"}', values: _x11 2x889}
      - {series: 'tailrace_tasks_running{job="tailrace", instance="b", pipeline="p"}', values: _x11 0 2x888}
      - {series: 'tailrace_tasks{job="tailrace", instance="b", pipeline="p", state="running"}', values: _x11 0 2x888}
      - {series: 'tailrace_tasks{job="tailrace", instance="b", pipeline="p", state="unknown"}', values: _x11 2 0x888}
      - {series: 'tailrace_lag_seconds{job="tailrace", instance="a", pipeline="p", shard="s1"}', values: 1x900}
      - {series: 'tailrace_lag_seconds{job="tailrace", instance="b", pipeline="p", shard="s2"}', values: NaN 0x899}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[15h])', eval_time: 15h, exp_samples: []}

  - name: one node goes, and then the quorum
    interval: 1m
    input_series:
      - {series: 'up{job="tailrace", instance="a"}', values: 1x40}
      - {series: 'up{job="tailrace", instance="b"}', values: 1x4 0x35}
      - {series: 'tailrace_lease_held{job="tailrace", instance="a"}', values: 1x19 0x20}
      - {series: 'tailrace_lease_held{job="tailrace", instance="b"}', values: 1x4 stale}
      - {series: 'up{job="tailrace-2", instance="c"}', values: 1x40}
      - {series: 'tailrace_lease_held{job="tailrace-2", instance="c"}', values: 1x40}
    alert_rule_test:
      - {alertname: TailraceNodeDown, eval_time: 9m}
      - alertname: TailraceNodeDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: tailrace, instance: b, severity: warning}
            exp_annotations:
              summary: Node b does not answer, or holds no lease.
              runbook_url: docs/runbook.md#tailracenodedown
      - {alertname: TailraceNoQuorum, eval_time: 20m}
      - alertname: TailraceNoQuorum
        eval_time: 21m
        exp_alerts: &no_quorum
          - exp_labels: {job: tailrace, severity: critical}
            exp_annotations:
              summary: No node of tailrace holds a lease, so no task runs.
              runbook_url: docs/runbook.md#tailracenoquorum
      - {alertname: TailraceNodeDown, eval_time: 30m}

  - name: no node answers at all
    interval: 1m
    input_series:
      - {series: 'up{job="tailrace", instance="a"}', values: 0x5}
    alert_rule_test:
      - {alertname: TailraceNoQuorum, eval_time: 2m, exp_alerts: *no_quorum}

  - name: a task goes between stalled and retrying, and then fails
    interval: 1m
    input_series:
      - {series: 'tailrace_tasks_intended{job="tailrace", pipeline="p"}', values: 3x20}
      - {series: 'tailrace_tasks_running{job="tailrace", pipeline="p"}', values: 3 2x19}
      - {series: 'tailrace_tasks{job="tailrace", pipeline="p", state="stalled"}', values: 0 1 0 1 0 1 0 0x13}
      - {series: 'tailrace_tasks{job="tailrace", pipeline="p", state="retrying"}', values: 0 0 1 0 1 0 1 0x13}
      - {series: 'tailrace_tasks{job="tailrace", pipeline="p", state="failed"}', values: 0x6 1x13}
    alert_rule_test:
      - {alertname: TailraceTasksStalled, eval_time: 5m}
      - alertname: TailraceTasksStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: warning}
            exp_annotations:
              summary: Pipeline p makes no progress in 1 of its tasks.
              runbook_url: docs/runbook.md#tailracetasksstalled
      - {alertname: TailraceTasksFailed, eval_time: 7m}
      - alertname: TailraceTasksFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: critical}
            exp_annotations:
              summary: Pipeline p waits for an operator in 1 of its tasks.
              runbook_url: docs/runbook.md#tailracetasksfailed
      - {alertname: TailraceTasksNotRunning, eval_time: 10m}
      - alertname: TailraceTasksNotRunning
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: warning}
            exp_annotations:
              summary: Pipeline p runs 1 fewer tasks than it should.
              runbook_url: docs/runbook.md#tailracetasksnotrunning

  - name: one shard falls ever further behind
    interval: 1m
    input_series:
      - {series: 'tailrace_lag_seconds{job="tailrace", pipeline="p", shard="s1"}', values: 0+60x1100}
      - {series: 'tailrace_lag_seconds{job="tailrace", pipeline="p", shard="s2"}', values: 0x1100}
    alert_rule_test:
      - {alertname: TailraceLagHigh, eval_time: 10m}
      - alertname: TailraceLagHigh
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: warning}
            exp_annotations:
              summary: Pipeline p is 11m 0s behind.
              runbook_url: docs/runbook.md#tailracelaghigh
      - {alertname: TailraceRetentionRunningOut, eval_time: 12h}
      - alertname: TailraceRetentionRunningOut
        eval_time: 18h
        exp_alerts: &running_out
          - exp_labels: {job: tailrace, pipeline: p, severity: critical}
            exp_annotations:
              summary: Pipeline p has used 75% of its source's retention.
              runbook_url: docs/runbook.md#tailraceretentionrunningout

  - name: a paused pipeline has no lag, and still uses up the retention until it is resumed
    interval: 1m
    input_series:
      - {series: 'tailrace_tasks{job="tailrace", pipeline="p", state="paused"}', values: 0x59 2x299 stale 2x838 0x60}
    alert_rule_test:
      - {alertname: TailraceRetentionRunningOut, eval_time: 13h}
      - {alertname: TailraceRetentionRunningOut, eval_time: 19h, exp_alerts: *running_out}
      - {alertname: TailraceRetentionRunningOut, eval_time: 20h10m}

  - name: a pipeline that is paused while it is behind stays behind
    interval: 1m
    input_series:
      - {series: 'tailrace_tasks{job="tailrace", pipeline="p", state="paused"}', values: 0x59 2x400}
      - {series: 'tailrace_lag_seconds{job="tailrace", pipeline="p", shard="s1"}', values: 46800x59 stale}
    alert_rule_test:
      - {alertname: TailraceRetentionRunningOut, eval_time: 6h, exp_alerts: *running_out}

  - name: a table is parked while its task runs
    interval: 1m
    input_series:
      - {series: 'tailrace_parked_tables{job="tailrace", pipeline="p", shard="s1"}', values: 0 1x9}
    alert_rule_test:
      - {alertname: TailraceTablesParked, eval_time: 5m}
      - alertname: TailraceTablesParked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: warning}
            exp_annotations:
              summary: Pipeline p leaves a table out of its sink.
              runbook_url: docs/runbook.md#tailracetablesparked

  - name: tables stay diverged through an election, and other states raise nothing
    interval: 1m
    input_series:
      - {series: 'tailrace_tables{job="tailrace", instance="a", pipeline="p", state="diverged"}', values: 0 2x2 0x20}
      - {series: 'tailrace_tables{job="tailrace", instance="b", pipeline="p", state="diverged"}', values: 0x4 2x5 0x10}
      - {series: 'tailrace_tables{job="tailrace", instance="b", pipeline="q", state="dropped"}', values: 1x20}
      - {series: 'tailrace_tables{job="tailrace", instance="b", pipeline="q", state="repairing"}', values: 1x20}
    alert_rule_test:
      - {alertname: TailraceTablesDiverged, eval_time: 5m}
      - alertname: TailraceTablesDiverged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, severity: critical}
            exp_annotations:
              summary: The sink of pipeline p differs from the source in 2 of its tables.
              runbook_url: docs/runbook.md#tailracetablesdiverged
      - {alertname: TailraceTablesDiverged, eval_time: 14m}

  - name: a slot keeps much WAL, first for a moment and then for long
    interval: 1m
    input_series:
      - {series: 'tailrace_retained_wal_bytes{job="tailrace", instance="a", pipeline="p", shard="s1"}', values: 2e10x3 1e6x5 2e10x20}
    alert_rule_test:
      - {alertname: TailraceRetainedWalHigh, eval_time: 14m}
      - alertname: TailraceRetainedWalHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: tailrace, pipeline: p, shard: s1, severity: critical}
            exp_annotations:
              summary: The slot of pipeline p keeps 20GB of WAL on shard s1.
              runbook_url: docs/runbook.md#tailraceretainedwalhigh

# Tailrace's alerts. Scrape each cluster as one job whose name starts with `tailrace`.
# Each runbook_url is relative to the repository: put the address of your copy in front of it.
groups:
  - name: tailrace
    rules:
      # SET THIS to the shortest time for which a source keeps its binlog, or a source topic its records.
      # One day is the least that `tailrace check` accepts without a warning.
      - record: tailrace:retention_seconds
        expr: vector(24 * 3600)

      # Only the leader counts tasks. Taking the greatest hides the zeros of a former one.
      - record: tailrace:tasks
        expr: max by (job, pipeline, state) (tailrace_tasks)

      # A task that has not yet heard from its source has a lag of NaN, which the comparison drops.
      - record: tailrace:lag_seconds
        expr: max by (job, pipeline) (tailrace_lag_seconds >= 0)

      # A task that is paused, or cannot connect after a move, has no lag to report. So while some task of a
      # pipeline is not running, this keeps the time up to which it had read. The ranges carry it over an election.
      - record: tailrace:stopped_since_seconds
        expr: |
          max by (job, pipeline) (
            tailrace:stopped_since_seconds
            or time() - max_over_time(tailrace:lag_seconds[5m])
            or 0 * sum by (job, pipeline) (tailrace:tasks) + time()
          )
          and sum by (job, pipeline) (max_over_time(tailrace:tasks{state!="running"}[2m])) > 0

      - record: tailrace:behind_seconds
        expr: |
          (time() - tailrace:stopped_since_seconds) > tailrace:lag_seconds
          or tailrace:lag_seconds
          or time() - tailrace:stopped_since_seconds

      - alert: TailraceNoQuorum
        expr: count by (job) (up{job=~"tailrace.*"}) unless max by (job) (tailrace_lease_held) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No node of {{ $labels.job }} holds a lease, so no task runs.
          runbook_url: docs/runbook.md#tailracenoquorum

      - alert: TailraceNodeDown
        expr: |
          (up{job=~"tailrace.*"} unless on (job, instance) tailrace_lease_held == 1)
          and on (job) tailrace_lease_held == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.instance }} does not answer, or holds no lease.
          runbook_url: docs/runbook.md#tailracenodedown

      - alert: TailraceTasksNotRunning
        expr: max by (job, pipeline) (tailrace_tasks_intended - tailrace_tasks_running) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} runs {{ $value }} fewer tasks than it should.
          runbook_url: docs/runbook.md#tailracetasksnotrunning

      - alert: TailraceTasksStalled
        expr: sum by (job, pipeline) (tailrace:tasks{state=~"stalled|retrying"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} makes no progress in {{ $value }} of its tasks.
          runbook_url: docs/runbook.md#tailracetasksstalled

      - alert: TailraceTasksFailed
        expr: sum by (job, pipeline) (tailrace:tasks{state="failed"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} waits for an operator in {{ $value }} of its tasks.
          runbook_url: docs/runbook.md#tailracetasksfailed

      # The range carries it over an election.
      - alert: TailraceTablesDiverged
        expr: max by (job, pipeline) (max_over_time(tailrace_tables{state="diverged"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The sink of pipeline {{ $labels.pipeline }} differs from the source in {{ $value }} of its tables.
          runbook_url: docs/runbook.md#tailracetablesdiverged

      - alert: TailraceTablesParked
        expr: sum by (job, pipeline) (tailrace_parked_tables) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} leaves a table out of its sink.
          runbook_url: docs/runbook.md#tailracetablesparked

      - alert: TailraceLagHigh
        expr: tailrace:lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind.
          runbook_url: docs/runbook.md#tailracelaghigh

      - alert: TailraceRetentionRunningOut
        expr: tailrace:behind_seconds / scalar(tailrace:retention_seconds) > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} has used {{ $value | humanizePercentage }} of its source's retention.
          runbook_url: docs/runbook.md#tailraceretentionrunningout

      # SET THIS limit to what the disk of each PostgreSQL server can spare.
      - alert: TailraceRetainedWalHigh
        expr: max by (job, pipeline, shard) (tailrace_retained_wal_bytes) > 10e9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The slot of pipeline {{ $labels.pipeline }} keeps {{ $value | humanize }}B of WAL on shard {{ $labels.shard }}.
          runbook_url: docs/runbook.md#tailraceretainedwalhigh

//! The gRPC contracts are generated from `tailrace/v1/*.proto`.

mod purge;

tonic::include_proto!("tailrace.v1");

/// gRPC reflection serves these descriptors.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// A table that is not streaming is in one of these states. Tables are listed in this order.
pub const TABLE_STATES: [&str; 4] = [DIVERGED, DROPPED, "repairing", "copying"];
pub const DIVERGED: &str = "diverged";
pub const DROPPED: &str = "dropped";

/// This function returns a state's place in [`TABLE_STATES`].
pub fn table_state_rank(state: &str) -> usize {
    TABLE_STATES
        .iter()
        .position(|known| *known == state)
        .unwrap_or(TABLE_STATES.len())
}

impl TableState {
    /// This method returns whether the state waits for an operator.
    pub fn is_persistent(&self) -> bool {
        self.state == DIVERGED || self.state == DROPPED
    }

    /// This method returns whether the table's changes are left out, which only the cause tells.
    pub fn is_parked(&self) -> bool {
        self.cause
            .as_ref()
            .is_some_and(|cause| cause.starts_with("it is parked"))
    }

    /// A running task shows its first diverged table as its problem. That is no error and has no kind, so only the
    /// text tells.
    fn is_subject_of(&self, problem: &str) -> bool {
        problem.starts_with(&format!("table {} is ", self.table))
    }
}

impl Task {
    /// This method returns the task's problem, unless that only repeats one of its tables or warnings.
    pub fn own_problem(&self) -> Option<&str> {
        let problem = self.problem.as_deref()?;
        let repeats_table = self
            .tables
            .first()
            .is_some_and(|first| first.state == DIVERGED && first.is_subject_of(problem));
        let repeats_warning = self.warnings.iter().any(|warning| warning.cause == problem);
        let has_trouble = matches!(self.state.as_str(), "stalled" | "retrying" | "failed");
        (has_trouble || !(repeats_table || repeats_warning)).then_some(problem)
    }

    pub fn has_diverged(&self) -> bool {
        self.table_counts.contains_key(DIVERGED)
    }
}

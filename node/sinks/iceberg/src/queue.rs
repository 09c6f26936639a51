//! This module turns the cluster's pending plans into work for single tables.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use tailrace_connector::PendingPlans;

use tailrace_change::{Result, TableName};
use uuid::Uuid;

use crate::plan::{Plan, TableWork, Target, WorkList};

#[derive(Default)]
pub struct PlanQueue {
    /// Each table's work is in the order in which it was first submitted.
    pub work: Vec<TableWork>,
    /// The plans' writers saw the local warehouses with these ids.
    pub folders: BTreeSet<String>,
    /// These tables lack rows that have already been acknowledged.
    pub held: BTreeSet<Uuid>,
    /// The work in these lists comes before all of `work`.
    pub lists: Vec<WorkList>,
}

/// This is one table's part of the queue.
#[derive(Default)]
pub struct TableQueue<'a> {
    pub lists: Vec<&'a WorkList>,
    pub work: Vec<&'a TableWork>,
    pub is_held: bool,
}

pub type WorkByTable<'a> = BTreeMap<&'a TableName, TableQueue<'a>>;

impl PlanQueue {
    pub fn of(pending: &PendingPlans) -> Result<Self> {
        let mut queue = Self::default();
        let mut fresh = Vec::new();
        for listed in &pending.plans {
            let plan = Plan::parse(&listed.body)?;
            queue.folders.extend(plan.folder);
            queue.held.extend(plan.lists.iter().map(|list| list.uuid));
            queue.lists.extend(plan.lists);
            queue.held.extend(plan.held.iter().map(|work| work.table.uuid));
            queue.work.extend(plan.held);
            let numbered = |table| TableWork {
                series: listed.series.clone(),
                number: listed.number,
                table,
            };
            fresh.extend(plan.tables.into_iter().map(numbered));
        }
        queue.work.extend(fresh);
        // A committer may have died after it moved work, and before it dropped the plans that had it.
        let mut seen = HashSet::new();
        queue
            .work
            .retain(|work| seen.insert((work.series.clone(), work.number, work.table.uuid)));
        let mut seen = HashSet::new();
        queue.lists.retain(|list| seen.insert(list.location.clone()));
        Ok(queue)
    }

    pub fn by_table(&self) -> WorkByTable<'_> {
        let mut by_table = WorkByTable::new();
        for list in &self.lists {
            let of_table = by_table.entry(&list.table).or_default();
            of_table.lists.push(list);
            of_table.is_held = true;
        }
        for work in &self.work {
            let of_table = by_table.entry(&work.table.name).or_default();
            of_table.work.push(work);
            of_table.is_held |= self.held.contains(&work.table.uuid);
        }
        by_table
    }

    pub fn targets(&self) -> BTreeSet<Target<'_>> {
        self.work
            .iter()
            .map(TableWork::target)
            .chain(self.lists.iter().map(WorkList::target))
            .collect()
    }

    pub fn holds(&self, name: &TableName) -> bool {
        self.by_table().get(name).is_some_and(|table| table.is_held)
    }
}

#[cfg(test)]
mod tests {
    use tailrace_connector::PendingPlan;

    use super::*;
    use crate::plan::TablePlan;

    #[test]
    fn held_work_keeps_its_place_and_counts_once() {
        let table = TablePlan::new(TableName::new("d", "t"), Uuid::nil());
        let (mut fresh, mut carrier) = (Plan::default(), Plan::default());
        fresh.tables.push(table.clone());
        carrier.held.extend([1, 2].map(|number| TableWork {
            series: "s".into(),
            number,
            table: table.clone(),
        }));
        let (fresh, carrier) = (fresh.into_json(), carrier.into_json());
        let plans = [(2, &fresh), (3, &fresh), (4, &carrier)].map(|(number, body)| PendingPlan {
            series: "s".into(),
            number,
            body: body.clone(),
        });
        let pending = PendingPlans {
            series: "s".into(),
            last: 4,
            applied: 1,
            plans: plans.into(),
            ..PendingPlans::default()
        };
        let numbers: Vec<_> = PlanQueue::of(&pending)
            .unwrap()
            .work
            .iter()
            .map(|work| work.number)
            .collect();
        assert_eq!(numbers, [1, 2, 3]);
    }
}

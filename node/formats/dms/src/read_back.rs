//! This module puts rows and a stream's records in the same terms: the primary key's fields as a JSON object, and a hash
//! of each field's JSON text. A partition key need not be the row's, so it only says where a delete must go.

use std::sync::Arc;

use async_trait::async_trait;
use tailrace_change::{Batch, Change, ControlEvent, Error, ErrorKind, Op, Result, Row, TableSchema};
use tailrace_connector::format::{Projector, ReadBack, RecordParser, Route, VisitImage};
use tailrace_connector::{Projection, ShardTable};

use crate::Settings;
use crate::added::Facts;
use crate::parser::{RecordParts, RowLayout, StreamParser};
use crate::plan::{Plan, require_fit_for_key};

pub struct DmsReadBack(pub Arc<Settings>);

#[async_trait]
impl ReadBack for DmsReadBack {
    async fn projector(&self, part: &ShardTable) -> Result<Box<dyn Projector>> {
        Ok(Box::new(TableProjector::new(&self.0, &part.table)?))
    }

    fn parser(&self, parts: &[(usize, &ShardTable, &dyn Projector)], _: Option<&str>) -> Box<dyn RecordParser> {
        let mut parser = StreamParser::default();
        for (index, part, projector) in parts {
            if let Some(own) = (*projector as &dyn std::any::Any).downcast_ref::<TableProjector>() {
                let name = self.0.mappings.target_name(&part.table.name);
                parser.add_part(*index, part, &name, own.layout.clone());
            }
        }
        Box::new(parser)
    }

    fn deletes_by_source_key(&self, table: &TableSchema) -> bool {
        !table.key.is_empty()
    }
}

struct TableProjector {
    plan: Plan,
    layout: Arc<RowLayout>,
    projection: Projection,
}

impl TableProjector {
    fn new(settings: &Settings, table: &TableSchema) -> Result<Self> {
        let plan = Plan::new(settings, table)?;
        let is_shown = |column: &usize| {
            plan.columns.iter().any(|field| field.writer.column == *column)
                && require_fit_for_key(settings, table, *column).is_ok()
        };
        let key_name = |column: &usize| table.columns[*column].name.clone();
        let gap = table.key.iter().find(|column| !is_shown(column)).map(|column| {
            Error::new(
                ErrorKind::Config,
                format!("its records do not show column {} of its key", key_name(column)),
                "Keep that column in the records, or hide it with format.hash.",
            )
        });
        let layout = RowLayout::new(&plan, &table.key);
        let projection = Projection {
            fields: layout.names.clone(),
            key: table.key.iter().map(key_name).collect(),
            gap,
            caveat: None,
        };
        Ok(Self {
            plan,
            layout: Arc::new(layout),
            projection,
        })
    }
}

impl Projector for TableProjector {
    fn route(&self) -> &Route {
        &self.plan.route
    }

    fn projection(&self) -> Projection {
        self.projection.clone()
    }

    /// An image is visited only if the filters let it have a record.
    fn project(&self, batch: &Batch, changes: &[Change], visit: &mut VisitImage) {
        let is_cascading = matches!(batch.events.first(), Some((_, ControlEvent::Cascaded)));
        let (mut text, mut scratch, mut key, mut hashes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (index, change) in changes.iter().enumerate() {
            let passes = |row: &Row| match is_cascading && change.op != Op::Insert {
                true => self.plan.filter.may_pass(*row, &batch.table(change).key),
                false => self.plan.filter.passes(*row),
            };
            let images = [batch.before(change), batch.after(change)];
            for row in images.into_iter().flatten().filter(passes) {
                text.clear();
                text.push(b'{');
                self.plan
                    .write_data(&mut text, row, None, &Facts::default(), &mut scratch);
                text.push(b'}');
                let parts = RecordParts::read(&text).unwrap_or_default();
                self.layout.write_key(&parts, &mut key);
                self.layout.hash(&parts, &mut hashes);
                visit(index, &key, &hashes);
            }
        }
    }
}

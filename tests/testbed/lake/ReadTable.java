import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.hadoop.HadoopTables;

/** Prints some columns of a table's rows with Iceberg's own library. Usage: ReadTable FOLDER COLUMN... */
class ReadTable {
  public static void main(String[] arguments) {
    Table table = new HadoopTables(new Configuration()).load(arguments[0]);
    List<String> columns = List.of(arguments).subList(1, arguments.length);
    for (Record row : IcebergGenerics.read(table).build()) {
      System.out.println(String.join("\t", columns.stream().map(name -> String.valueOf(row.getField(name))).toList()));
    }
  }
}

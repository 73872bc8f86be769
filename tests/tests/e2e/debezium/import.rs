//! `opgate import debezium`, on each form of file.

use opgate_config::{ConfigSource, Plan};
use opgate_tests::{Output, fixture, opgate, output};

pub async fn import(text: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    output(opgate(&["import", "debezium", file.path().to_str().unwrap()])).await
}

pub fn connector(name: &str) -> String {
    std::fs::read_to_string(fixture(&format!("debezium/{name}"))).unwrap()
}

fn check(yaml: &str) -> Result<Plan, String> {
    Plan::check(&ConfigSource::from_text("imported", yaml)).map_err(|problems| problems.to_string())
}

/// Each connector has the config that it should become beside it.
#[tokio::test]
async fn each_form_of_file_becomes_the_expected_config() {
    for name in ["orders.json", "outbox.json", "flatten.properties", "server.properties"] {
        let imported = import(&connector(name)).await.success().stdout;
        let (ours, expected) = (check(&imported).unwrap(), check(&connector(&format!("{name}.yaml"))).unwrap());
        assert_eq!(ours.sources, expected.sources, "{name}");
        assert_eq!(ours.routes, expected.routes, "{name}");
        assert!(ours.warnings.lines().is_empty(), "{name}: {:?}", ours.warnings.lines());

        let from_windows = format!("\u{feff}\r\n{}", connector(name).replace('\n', "\r\n"));
        assert_eq!(import(&from_windows).await.success().stdout, imported, "{name}");
    }
}

#[tokio::test]
async fn two_secrets_with_one_key_get_two_variables() {
    let second = "mongodb.password=${file:/run/other.properties:kafka.password}\n";
    let imported = import(&(connector("flatten.properties") + second)).await.success().stdout;
    assert!(
        imported.contains(":${KAFKA_PASSWORD}@") && imported.contains("password: ${KAFKA_PASSWORD_2}"),
        "{imported}"
    );
}

#[tokio::test]
async fn what_would_change_the_records_does_not_validate() {
    for (line, named) in [
        ("value.converter=io.confluent.connect.avro.AvroConverter", "value.converter"),
        ("value.converter=", "value.converter"),
        ("key.converter.schemas.enable=false", "key.converter"),
        ("field.renames=shop.a.b:s3cret", "field.renames"),
        ("snapshot.mode=always", "snapshot.mode"),
        ("transforms=unwrap,route\ntransforms.route.type=RegexRouter", "transforms.route"),
        ("transforms.unwrap.add.fields=op", "transforms.unwrap.add.fields"),
        ("transforms.unwrap.predicate=p", "transforms.unwrap.predicate"),
        ("collection.include.list=shop.(?!tmp).*", "collection.include.list"),
        ("field.exclude.list=${FIELDS}", "field.exclude.list"),
        ("colection.include.list=s3cret", "colection.include.list"),
        ("s3cret", "a line that is not a setting"),
    ] {
        let imported = import(&format!("{}{line}\n", connector("flatten.properties"))).await.success();
        let refusal = check(&imported.stdout).err().unwrap_or_else(|| panic!("`{line}` validates"));
        assert!(refusal.contains("undecided") && refusal.contains(named), "{line}: {refusal}");
        assert!(!imported.stderr.contains("s3cret") && !imported.stderr.contains("p@ss"), "{}", imported.stderr);
    }
}

#[tokio::test]
async fn a_file_that_is_not_a_mongodb_connector_is_refused_with_the_cause() {
    for (text, cause) in [
        ("", "it has no `connector.class`"),
        ("{\"name\": \"a\",\n}", "it is not valid JSON"),
        ("// shop\n{\"connector.class\": \"a\"}", "it is not valid JSON"),
        ("connector.class=\"MongoDbConnector\"", "is in quotes"),
        ("[]", "it is not one connector's settings"),
        ("a=\\u12", "malformed"),
        ("connector.class=io.debezium.connector.mysql.MySqlConnector", "not Debezium's MongoDB connector"),
        ("connector.class=MongoDbConnector", "it has no `mongodb.connection.string`"),
    ] {
        let refused = import(text).await;
        assert!(refused.code == 2 && refused.stderr.contains(cause) && refused.stdout.is_empty(), "{}", refused.stderr);
    }
}

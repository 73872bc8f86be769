//! Keeps Elasticsearch and OpenSearch indexes equal to their routes.

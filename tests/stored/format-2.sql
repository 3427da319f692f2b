-- A dump of a format 2 store, with its expiry times moved far ahead.
PRAGMA application_id = 1296257108;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE changes (position INTEGER PRIMARY KEY, writer TEXT NOT NULL, key TEXT NOT NULL);
INSERT INTO "changes" VALUES(1,'41312ff636774b8e','session:976de700d0bb45e30d89d4aaa3c68556');
INSERT INTO "changes" VALUES(2,'41312ff636774b8e','slow-tool:918da971e3adb86076cb604250c34b9d');
INSERT INTO "changes" VALUES(3,'41312ff636774b8e','call:3825d12b47430805');
INSERT INTO "changes" VALUES(4,'41312ff636774b8e','call:3825d12b47430805');
INSERT INTO "changes" VALUES(5,'41312ff636774b8e','call:3825d12b47430805');
INSERT INTO "changes" VALUES(6,'41312ff636774b8e','call:fcf349f5260af08f');
INSERT INTO "changes" VALUES(7,'41312ff636774b8e','call:fcf349f5260af08f');
INSERT INTO "changes" VALUES(8,'41312ff636774b8e','call:fcf349f5260af08f');
CREATE TABLE entries (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        expires_at REAL NOT NULL,
        owner TEXT NOT NULL,
        tags TEXT NOT NULL,
        value BLOB NOT NULL
    );
INSERT INTO "entries" VALUES(1,'session:976de700d0bb45e30d89d4aaa3c68556',20000000000.0,'','["sessions"]',CAST('{"upstream":"8d45c3abcd851233378cbf61087151e4","revision":"2025-11-25","envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"elicitation":{},"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"abilities":["form elicitation","multi-select elicitation"],"list_changes":["toolsListChanged"],"saved_at":1798286334.5904598}' AS BLOB));
INSERT INTO "entries" VALUES(2,'slow-tool:918da971e3adb86076cb604250c34b9d',20000000000.0,'','["slow-tools"]',CAST('' AS BLOB));
INSERT INTO "entries" VALUES(3,'call:3825d12b47430805',20000000000.0,'01877d5878485ff9','["calls","976de700d0bb45e30d89d4aaa3c68556","unsettled:8d45c3abcd851233378cbf61087151e4"]',CAST('{"id":"3825d12b47430805","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798286334.621872,"format":2,"route":"default","signature":"65237821f340839c74fab6ce964b7e34","context":"258e56951487034d13a225509a00c44a","principal":"4f3a539bcfc1a3120158ff8d0dff8505","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"elicitation":{},"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":3,"phase":"finished","since":1798286334.8158922,"task_id":"finished","status":"completed","poll_seconds":0.05,"outcome":"completed","poller":"41312ff636774b8e","held":true,"tickets":[{"id":"d434a3634807542a9318a15e","request_id":"2","revision":"2025-11-25","asked_at":1798286334.621872,"client":{},"session":"976de700d0bb45e30d89d4aaa3c68556","identity":"0da9f5bf56f6c6635fc8004638ac57ec","tags":["d02d4bcb4aa86daeb117d991ab0bdf79","46192129dd56956e57f566743a96636c"],"abilities":["form elicitation","multi-select elicitation"],"stream":1,"opened_at":1798286334.6367462,"left_at":1798286334.690298,"survived":0.0}]}' AS BLOB));
INSERT INTO "entries" VALUES(4,'result:3825d12b47430805',20000000000.0,'','[]',CAST('{"result":{"content": [{"type": "text", "text": "flashed before the upgrade"}]}}' AS BLOB));
INSERT INTO "entries" VALUES(5,'call:fcf349f5260af08f',20000000000.0,'e0590dde7c42e29f','["calls","976de700d0bb45e30d89d4aaa3c68556","unsettled:8d45c3abcd851233378cbf61087151e4"]',CAST('{"id":"fcf349f5260af08f","upstream":"8d45c3abcd851233378cbf61087151e4","url":"http://127.0.0.1:9/mcp","method":"tools/call","name":"flash","started_at":1798286334.8405643,"format":2,"route":"default","signature":"da897d3993dce8da67620b0440966c3d","context":"8b7060d91132df7edd7461090eac9d2b","principal":"d1a14f0f80a486059bf08bdec1457281","needs_client":true,"envelope":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"elicitation":{},"extensions":{"io.modelcontextprotocol/tasks":{}}},"io.modelcontextprotocol/clientInfo":{"name": "raw-client", "version": "1.0"}},"edition":1,"phase":"polling","since":1798286334.8626075,"task_id":"running","status":"working","poll_seconds":0.05,"poller":"41312ff636774b8e","held":true,"tickets":[{"id":"f13855f02425980615fbef40","request_id":"3","revision":"2025-11-25","asked_at":1798286334.8405643,"client":{},"session":"976de700d0bb45e30d89d4aaa3c68556","identity":"a183779040f1abf821db05b2f3755a0a","tags":["47b6866d0f9b690ca091781573b870da","86ee6955e5402986c59b322a998b6566"],"abilities":["form elicitation","multi-select elicitation"],"stream":1,"opened_at":1798286334.8423262,"left_at":1798286334.8863833,"survived":0.0}]}' AS BLOB));
CREATE TABLE meta (secret BLOB NOT NULL);
INSERT INTO "meta" VALUES(X'C25DA26E8A78FF9BBD0E27C4BBCEADF745B7D919C75F1658495C28F6337450E8');
CREATE TABLE tags (tag TEXT NOT NULL, entry INTEGER NOT NULL, PRIMARY KEY (tag, entry)) WITHOUT ROWID;
INSERT INTO "tags" VALUES('976de700d0bb45e30d89d4aaa3c68556',3);
INSERT INTO "tags" VALUES('976de700d0bb45e30d89d4aaa3c68556',5);
INSERT INTO "tags" VALUES('calls',3);
INSERT INTO "tags" VALUES('calls',5);
INSERT INTO "tags" VALUES('sessions',1);
INSERT INTO "tags" VALUES('slow-tools',2);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',3);
INSERT INTO "tags" VALUES('unsettled:8d45c3abcd851233378cbf61087151e4',5);
CREATE INDEX entries_by_expiry ON entries (expires_at);
CREATE TRIGGER tag AFTER INSERT ON entries BEGIN
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END;
CREATE TRIGGER retag AFTER UPDATE OF tags ON entries WHEN new.tags != old.tags BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END;
CREATE TRIGGER untag AFTER DELETE ON entries BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
    END;
COMMIT;
